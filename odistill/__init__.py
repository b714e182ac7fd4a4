"""Learn language-model distillation by doing it"""

__version__ = "0.1.0"

from importlib import import_module
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from . import tiny
    from .data.examples import Example, read_prompts
    from .errors import OdistillError, OdistillWarning
    from .measure.evaluation import Evaluation, evaluate
    from .course.explorer import beta_explorer
    from .apps.form import settings_form
    from .engine.grading import grade
    from .teachers.server import connect
    from .engine.synthesis import synthesize
    from .engine.traces import Trace
    from .measure.diagnosis import diagnose
    from .losses import divergence
    from .train.calls import finetune, off_policy, on_policy, reinforce
    from .llm.models import Model, load
    from .measure.checking import Report, check
    from .views.comparison import compare_runs
    from .train.runs import Run, load_run
    from .apps.playground import playground

__all__ = [
    "Evaluation",
    "Example",
    "Model",
    "OdistillError",
    "OdistillWarning",
    "Report",
    "Run",
    "Trace",
    "beta_explorer",
    "check",
    "compare_runs",
    "connect",
    "diagnose",
    "divergence",
    "evaluate",
    "finetune",
    "grade",
    "load",
    "load_run",
    "off_policy",
    "on_policy",
    "playground",
    "read_prompts",
    "reinforce",
    "settings_form",
    "synthesize",
    "tiny",
]

# Names load on first use, so that `import odistill` and `odistill --help` do not wait for torch.
_MODULES = {
    "data.examples": ["Example", "read_prompts"],
    "errors": ["OdistillError", "OdistillWarning"],
    "measure.evaluation": ["Evaluation", "evaluate"],
    "course.explorer": ["beta_explorer"],
    "apps.form": ["settings_form"],
    "engine.grading": ["grade"],
    "teachers.server": ["connect"],
    "engine.synthesis": ["synthesize"],
    "measure.diagnosis": ["diagnose"],
    "engine.traces": ["Trace"],
    "losses": ["divergence"],
    "train.calls": ["finetune", "off_policy", "on_policy", "reinforce"],
    "llm.models": ["Model", "load"],
    "measure.checking": ["Report", "check"],
    "views.comparison": ["compare_runs"],
    "train.runs": ["Run", "load_run"],
    "apps.playground": ["playground"],
}


def __getattr__(name: str) -> Any:
    for module, names in _MODULES.items():
        if name in names:
            return getattr(import_module(f".{module}", __name__), name)
    if name.isidentifier() and name[0] != "_" and find_spec(f".{name}", __name__):  # `tiny`, or a released path
        return import_module(f".{name}", __name__)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
