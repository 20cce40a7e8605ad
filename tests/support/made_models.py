"""Model folders that nnU-Net loads, with weights that nobody trained."""

import json

import torch
from nnunetv2.utilities.get_network_from_plans import get_network_from_plans
from nnunetv2.utilities.label_handling.label_handling import determine_num_input_channels
from nnunetv2.utilities.plans_handling.plans_handler import PlansManager

from nnunet_ramp.storage.model.trained_model import Model

LABELS = {"background": 0, "a": 1, "b": 2, "c": 3}


class Bright(torch.nn.Module):
    """Gives value 1 to the voxels that are brighter than the mean by a standard deviation, and no other any chance."""

    def __init__(self, input_channels, num_classes, **_):
        super().__init__()
        self.outputs = num_classes

    def forward(self, image):
        first = image[:, :1]
        return torch.cat([first * 0, 4 * (first - 1), *[first * 0 - 20] * (self.outputs - 2)], 1)


def configuration(patch, spacing=None, *, bright=False, **changes):
    """A small U-Net, whose random weights make its masks change with any flip of the image."""
    dimensions, arguments = len(patch), {"order": 3, "order_z": 0, "force_separate_z": None, "is_seg": False}
    architecture = {
        "network_class_name": f"{__name__}.Bright"
        if bright
        else "dynamic_network_architectures.architectures.unet.PlainConvUNet",
        "arch_kwargs": {
            "n_stages": 2,
            "features_per_stage": [4, 4],
            "conv_op": f"torch.nn.Conv{dimensions}d",
            "kernel_sizes": 3,
            "strides": [1, 2],
            "n_conv_per_stage": 1,
            "n_conv_per_stage_decoder": 1,
            "norm_op": f"torch.nn.InstanceNorm{dimensions}d",
            "norm_op_kwargs": {"affine": True},
            "nonlin": "torch.nn.Tanh",
            "nonlin_kwargs": {},
        },
        "_kw_requires_import": ["conv_op", "norm_op", "nonlin"],
    }
    return {
        "preprocessor_name": "DefaultPreprocessor",
        "patch_size": list(patch),
        "spacing": list(spacing or [1] * dimensions),
        "normalization_schemes": ["ZScoreNormalization"] * 4,
        "use_mask_for_norm": [False] * 4,
        "architecture": architecture,
        **{f"resampling_fn_{kind}": "resample_data_or_seg_to_shape" for kind in ("data", "seg", "probabilities")},
        "resampling_fn_data_kwargs": arguments,
        "resampling_fn_seg_kwargs": arguments | {"order": 1, "is_seg": True},
        "resampling_fn_probabilities_kwargs": arguments | {"order": 1},
    } | changes


def write_model(results, dataset_json, name="made", *, folds=(0,), mirror=None, order=(0, 1, 2), **configurations):
    """The model of the configuration `name`, in a dataset's results folder. Each fold has weights of its own."""
    pictures = dataset_json["file_ending"] in (".png", ".tif")
    reader = dataset_json.get("overwrite_image_reader_writer", "NaturalImage2DIO" if pictures else "SimpleITKIO")
    count = len(dataset_json["channel_names"])
    window = {
        "mean": 0,
        "std": 200,
        "median": 0,
        "min": -900,
        "max": 900,
        "percentile_00_5": -500,
        "percentile_99_5": 500,
    }
    for own in configurations.values():
        own.update({key: own[key][:count] for key in ("normalization_schemes", "use_mask_for_norm")})
    plans = {
        "dataset_name": results.name,
        "plans_name": "plans",
        "image_reader_writer": reader,
        "original_median_spacing_after_transp": [999, *configurations[name]["spacing"]][-3:],
        "original_median_shape_after_transp": [1, *configurations[name]["patch_size"]][-3:],
        "transpose_forward": list(order),
        "transpose_backward": [order.index(axis) for axis in range(3)],
        "label_manager": "LabelManager",
        "foreground_intensity_properties_per_channel": {str(channel): window for channel in range(count)},
        "configurations": configurations,
    }
    model = Model(results / f"nnUNetTrainer__plans__{name}")
    manager = PlansManager(plans)
    settings = manager.get_configuration(name)
    for fold in folds:
        torch.manual_seed(fold)
        network = get_network_from_plans(
            settings.network_arch_class_name,
            settings.network_arch_init_kwargs,
            settings.network_arch_init_kwargs_req_import,
            determine_num_input_channels(manager, settings, dataset_json),
            manager.get_label_manager(dataset_json).num_segmentation_heads,
            deep_supervision=False,
        )
        model.fold(fold).mkdir(parents=True)
        checkpoint = {
            "network_weights": network.state_dict(),
            "trainer_name": "nnUNetTrainer",
            "init_args": {"configuration": name},
            "inference_allowed_mirroring_axes": mirror,
        }
        torch.save(checkpoint, model.fold(fold) / "checkpoint_final.pth")
    (model.folder / "plans.json").write_text(json.dumps(plans))
    (model.folder / "dataset.json").write_text(json.dumps(dataset_json))
    return model
