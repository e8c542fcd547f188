# The public API. Type checkers read this file, and `__init__.py` imports each name on first use.
from .acting.evaluation import Evaluation as Evaluation
from .acting.policy import Policy as Policy
from .core.batch import Batch as Batch
from .core.environments import MaskFromInfo as MaskFromInfo
from .core.errors import DataError as DataError
from .core.errors import OfflineRLError as OfflineRLError
from .core.errors import OfflineRLWarning as OfflineRLWarning
from .core.spaces import Simplex as Simplex
from .data.dataset import Dataset as Dataset
from .data.loading import load as load
from .data.loading import stream as stream
from .data.tools.reshaping import convert as convert
from .data.tools.reshaping import filter_episodes as filter_episodes
from .data.tools.reshaping import merge as merge
from .data.tools.reshaping import split as split
from .data.tools.summary import inspect as inspect
from .data.tools.validation import validate as validate
from .data.writing.recorder import Recorder as Recorder
from .data.writing.recorder import RecordExperience as RecordExperience
from .estimation.ope import ope as ope
from .exporting import export as export
from .models.config import ModelConfig as ModelConfig
from .models.imitation import ImitationModel as ImitationModel
from .models.model import Model as Model
from .models.model import ModelOutput as ModelOutput
from .models.recurrent import RecurrentNetwork as RecurrentNetwork
from .readers.reader import Reader as Reader
from .recording import record as record
from .reporting.page import report as report
from .runs.group import RunGroup as RunGroup
from .runs.run import Run as Run
from .runs.run import load_policy as load_policy
from .runs.scoring import evaluate as evaluate
from .training.entry import train as train
from .training.trainer import Trainer as Trainer

__version__: str
