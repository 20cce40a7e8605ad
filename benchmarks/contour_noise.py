"""Where a trained noise network puts its noise: `python -m benchmarks.contour_noise --help`."""

import numpy as np
import torch
from acvl_utils.cropping_and_padding.padding import pad_nd_image
from nnunetv2.training.nnUNetTrainer.nnUNetTrainer import nnUNetTrainer
from nnunetv2.utilities.plans_handling.plans_handler import PlansManager
from scipy.ndimage import distance_transform_edt

from benchmarks.accuracy import parse_options
from benchmarks.runs import SCORED, Run
from nnunet_ramp.storage.dataset.raw_dataset import OpenDataset
from nnunet_ramp.storage.folders import read_json

BANDS = {
    "Inside, 2 or more voxels deep": (-np.inf, -2),
    "The voxels on either side of the contour": (-1, 1),
    "Outside, 2 to 4 voxels away": (2, 4),
    "Outside, further away": (4.01, np.inf),
}


def main() -> None:
    options = parse_options()
    (method,) = options.methods or ["ContourNoise"]
    run = Run("atrium", 0, method, options.data, options.work, options.full_size)
    (path,) = run.folder.glob(f"nnUNet_results/*/*__{run.configuration}/fold_all/checkpoint_final.pth")
    checkpoint = torch.load(path, map_location="cpu", weights_only=False)
    plans = PlansManager(checkpoint["init_args"]["plans"])
    configuration = plans.get_configuration(run.configuration)
    network = nnUNetTrainer.build_network_architecture(plans, configuration, 1, 1, False)
    network.load_state_dict(checkpoint["ramp"]["kit"]["noise"]["network"])
    multiple = np.prod(configuration.pool_op_kernel_sizes, axis=0)
    (folder,) = run.folder.glob(f"nnUNet_raw/Dataset{SCORED['test']:03d}_*")
    dataset_json = read_json(folder / "dataset.json")
    means = []
    for files in OpenDataset(folder).files.values():
        image, labels, _ = configuration.preprocessor_class(verbose=False).run_case(
            list(map(str, files.images)), str(files.label), plans, configuration, dataset_json
        )
        padded, inner = pad_nd_image(image, shape_must_be_divisible_by=[1, *multiple], return_slicer=True)
        with torch.no_grad():
            noise = network(torch.from_numpy(padded)[None])[0].sigmoid().numpy()[inner][0]
        atrium = labels[0] == 1
        distance = distance_transform_edt(~atrium) - distance_transform_edt(atrium)
        means.append([noise[(distance >= low) & (distance <= high)].mean() for low, high in BANDS.values()])
    for band, values in zip(BANDS, np.transpose(means), strict=True):
        print(f"| {band} | {values.mean():.3f} |")
    print(f"The contour has the most noise in {np.sum(np.argmax(means, axis=1) == 1)} of {len(means)} test cases.")


if __name__ == "__main__":
    main()
