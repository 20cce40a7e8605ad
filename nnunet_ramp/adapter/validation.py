"""The validation after training: whole predictions, saved unmasked and scored only on what is annotated."""

import shutil
from collections import deque
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
import torch
from nnunetv2.configuration import default_num_processes
from nnunetv2.inference.export_prediction import export_prediction_from_logits, resample_and_save
from nnunetv2.inference.predict_from_raw_data import nnUNetPredictor
from nnunetv2.training.dataloading.nnunet_dataset import infer_dataset_class
from nnunetv2.utilities.label_handling.label_handling import convert_labelmap_to_one_hot
from torch import Tensor, distributed

from nnunet_ramp.adapter.preflight import Run
from nnunet_ramp.evaluation.nnunet_summary import write_summary
from nnunet_ramp.evaluation.stock_cases import stock_may_score
from nnunet_ramp.storage.dataset.raw_dataset import OpenDataset
from nnunet_ramp.storage.folders import PARTIAL_VALIDATION, VALIDATION

_CASES_BETWEEN_BARRIERS = 20  # NCCL times out when one rank waits for long.


def validate(trainer: Any, network: torch.nn.Module, run: Run, save_probabilities: bool) -> dict[str, Any] | None:
    """Predict the fold's validation cases. The first rank returns the summary, if there is anything to score."""
    folder = Path(trainer.output_folder)
    if trainer.local_rank == 0:
        # Probabilities of an earlier validation would otherwise be ensembled beside the new masks.
        for name in (VALIDATION, PARTIAL_VALIDATION):
            shutil.rmtree(folder / name, ignore_errors=True)
        (folder / VALIDATION).mkdir()
    for_stock = stock_may_score(run.table, run.scheme.structures, run.fold.validation, run.fold.never_validated)
    outputs = {
        case: folder / (VALIDATION if case in for_stock else PARTIAL_VALIDATION) / case for case in run.fold.validation
    }
    _predict(trainer, network, run, outputs, save_probabilities)
    if trainer.local_rank != 0 or not outputs:
        return None
    ending = trainer.dataset_json["file_ending"]
    predictions = {case: path.with_name(case + ending) for case, path in outputs.items()}
    references = OpenDataset.find(run.dataset).label_files
    return write_summary(predictions, references, run.table, trainer.dataset_json, folder / VALIDATION / "summary.json")


def _predict(trainer: Any, network: torch.nn.Module, run: Run, outputs: dict[str, Path], probabilities: bool) -> None:
    plans, configuration = trainer.plans_manager, trainer.configuration_manager
    predictor = nnUNetPredictor(perform_everything_on_device=True, device=trainer.device, allow_tqdm=False)
    mirroring = trainer.inference_allowed_mirroring_axes
    predictor.manual_initialization(network, plans, configuration, None, trainer.dataset_json, "", mirroring)
    # The second stage of a cascade needs an input for every case, also for those that are only ever trained on.
    keys = [*outputs, *(run.fold.never_validated if configuration.next_stage_names else ())]
    cases = trainer.dataset_class(
        trainer.preprocessed_dataset_folder, keys, trainer.folder_with_segs_from_previous_stage
    )
    ranks = distributed.get_world_size() if trainer.is_ddp else 1
    threads = torch.get_num_threads()
    # Fold all must not replace a held-out prediction with one of a case that it was trained on.
    others = Path(trainer.output_folder_base).glob("fold_[0-9]*/validation*/*") if trainer.fold == "all" else ()
    held_out = {path.name.removesuffix(trainer.dataset_json["file_ending"]) for path in others}

    def export(case: str, logits: Tensor, properties: dict[str, Any]) -> None:
        if case in outputs:
            outputs[case].parent.mkdir(exist_ok=True)
            export_prediction_from_logits(
                logits,
                properties,
                configuration,
                plans,
                trainer.dataset_json,
                str(outputs[case]),
                probabilities,
                threads,
            )
        for stage in configuration.next_stage_names or ():
            if case not in held_out:
                _hand_to_next_stage(trainer, run, stage, case, logits, properties, threads)

    pending: deque[Future[None]] = deque()
    with ThreadPoolExecutor(default_num_processes) as pool:
        for index, case in enumerate(keys):
            if trainer.is_ddp and index % (_CASES_BETWEEN_BARRIERS * ranks) == 0:
                distributed.barrier()
            if index % ranks != trainer.local_rank:
                continue
            trainer.print_to_log_file(f"Predicting case {index + 1} of {len(keys)}")
            data, _, previous_stage, properties = cases.load_case(case)
            data = np.array(data[:])
            if previous_stage is not None:
                labels = trainer.label_manager.foreground_labels
                data = np.vstack([data, convert_labelmap_to_one_hot(previous_stage[:], labels, data.dtype)])
            logits = predictor.predict_sliding_window_return_logits(torch.from_numpy(data)).cpu()
            pending.append(pool.submit(export, case, logits, properties))
            if len(pending) > default_num_processes:
                pending.popleft().result()
        for job in pending:
            job.result()
    if trainer.is_ddp:
        distributed.barrier()


def _hand_to_next_stage(
    trainer: Any, run: Run, stage: str, case: str, logits: Tensor, properties: dict[str, Any], threads: int
) -> None:
    plans = trainer.plans_manager
    source = run.dataset.preprocessed / plans.get_configuration(stage).data_identifier
    if not (source / f"{case}.pkl").is_file():
        trainer.print_to_log_file(f"{stage} is not preprocessed, so it gets no input. Preprocess it, then run --val.")
        return
    kind = infer_dataset_class(str(source))
    shape = kind(str(source), [case]).load_case(case)[0].shape[1:]
    folder = Path(trainer.output_folder_base) / "predicted_next_stage" / stage
    folder.mkdir(parents=True, exist_ok=True)
    # Folds that run side by side both write the cases that neither validates, so each file is swapped in whole.
    scratch = Path(trainer.output_folder) / f".unfinished-{trainer.local_rank}-{case}"
    configuration = trainer.configuration_manager
    resample_and_save(
        logits, shape, str(scratch), plans, configuration, properties, trainer.dataset_json, threads, kind
    )
    for ending in (".b2nd", ".npz"):
        if (written := scratch.with_name(scratch.name + ending)).exists():
            written.replace(folder / f"{case}{ending}")
