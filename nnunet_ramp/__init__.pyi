# The public API. `__init__.py` loads each name from here on first use.

from .annotation.table import AnnotationTable as AnnotationTable
from .annotation.table import CaseRecord as CaseRecord
from .conversion.annotate import annotate as annotate
from .conversion.convert import Conversion as Conversion
from .conversion.convert import convert as convert
from .conversion.merge import merge as merge
from .conversion.scan import Inventory as Inventory
from .conversion.scan import scan as scan
from .demo.run import Demo as Demo
from .demo.run import run_demo as run_demo
from .errors import RampError as RampError
from .evaluation.evaluate import evaluate as evaluate
from .evaluation.scores import Evaluation as Evaluation
from .labelling.complete import complete as complete
from .labelling.completed_dataset import CompletedDataset as CompletedDataset
from .labelling.suggest import Suggestions as Suggestions
from .labelling.suggest import suggest as suggest
from .prediction.export import Export as Export
from .prediction.export import export as export
from .prediction.predict import Predictions as Predictions
from .prediction.predict import predict as predict
from .prediction.prepare import Prepared as Prepared
from .prediction.prepare import prepare as prepare
from .prediction.restore import restore as restore
from .report.dataset.inspect import Inspection as Inspection
from .report.dataset.inspect import inspect as inspect
from .report.models.page import Report as Report
from .report.models.page import write_report as write_report
from .selection.find_best import find_best as find_best
from .selection.ranking import Selection as Selection
from .storage.dataset.ct_window import write_fingerprint as write_fingerprint
from .storage.dataset.publish import check_destination as check_destination
from .storage.dataset.raw_dataset import OpenDataset as OpenDataset
from .storage.folders import Dataset as Dataset
from .training.configure import configure as configure
from .workflow.train import Training as Training
from .workflow.train import train as train

__version__: str

def register() -> None: ...
