from . import lora as lora, ops as ops, plots as plots, testing as testing
from .checkpoint.source import MemorySource as MemorySource, Source as Source
from .circuits.attribution import attribute as attribute
from .circuits.patching import patch as patch
from .diagnosis.backward.check import check_grads as check_grads
from .diagnosis.check import check as check
from .diagnosis.functions.check import check_function as check_function
from .diagnosis.reports.arrays import FunctionReport as FunctionReport, GradientReport as GradientReport
from .diagnosis.reports.forward import Report as Report
from .drafting import (
    DraftOutput as DraftOutput,
    DraftState as DraftState,
    draft as draft,
    draft_step as draft_step,
    init_draft_state as init_draft_state,
)
from .errors import (
    CapacityError as CapacityError,
    CheckpointError as CheckpointError,
    InputError as InputError,
    JaxrefError as JaxrefError,
    UnsupportedError as UnsupportedError,
)
from .evaluation.from_python import evaluate as evaluate
from .generation.from_python import Generated as Generated, generate as generate
from .gradients import AttnGrads as AttnGrads, attn_grads as attn_grads, grads as grads
from .hooks.calls import RoundingCall as RoundingCall, RoutingCall as RoutingCall
from .hooks.modes import (
    Activations as Activations,
    Arithmetic as Arithmetic,
    KVStorage as KVStorage,
    StateStorage as StateStorage,
)
from .initialising import init as init
from .kernels.residues.choice import products as products
from .loading.opening import open as open
from .model import Model as Model
from .pure import (
    Output as Output,
    flip_table as flip_table,
    forward as forward,
    init_state as init_state,
    log_probs as log_probs,
    loss as loss,
    sites as sites,
    unembed as unembed,
)
from .reference import Reference as Reference, load as load, load_tokenizer as load_tokenizer
from .running.sharding import shardings as shardings
from .saving import save as save
from .spec import Spec as Spec
from .state import State as State

__version__: str
