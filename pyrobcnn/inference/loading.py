"""Opening a saved posterior, ensemble or checkpoint."""

from collections.abc import Callable, Iterable, Sequence
from itertools import repeat

from torch import nn

from pyrobcnn.guides.auto import AnyGuide
from pyrobcnn.inference.ensemble import Ensemble
from pyrobcnn.inference.history import History
from pyrobcnn.inference.posterior import Posterior
from pyrobcnn.inference.units import Units
from pyrobcnn.models.base import Model
from pyrobcnn.storage import container
from pyrobcnn.storage.atomic import PathLike
from pyrobcnn.storage.state import Code, MissingCodeError, unpack
from pyrobcnn.storage.tree import Saved


def load(
    path: PathLike,
    net: nn.Module | Sequence[nn.Module] | None = None,
    *,
    classes: Iterable[type] = (),
    guide: Callable[[Model], AnyGuide] | None = None,
    device: str = "cpu",
) -> Posterior | Ensemble:
    """Read a saved model or a checkpoint. No code in the file is ever run.

    Args:
        path: The file.
        net: An instance of your own network, if the model wraps one. Its weights don't matter. If an
            ensemble's members have different ones, a list of them in order.
        classes: Your own guide or likelihood classes, if the file has any.
        guide: A function from the model to the guide, for an autoguide that a file cannot describe.
        device: Where to put the model.
    """
    saved = container.read(path)
    nets = repeat(net) if net is None or isinstance(net, nn.Module) else iter(net)
    try:
        result = _built(saved, Code(nets, tuple(classes), guide, any_net="members" not in saved))
    except MissingCodeError:
        raise
    except (KeyError, TypeError, ValueError, RuntimeError) as error:
        cause = "is damaged" if net is None else "was not saved from a network like the `net` given"
        raise ValueError(f"{path} {cause}: {error}") from error
    return result.to(device)


def _built(saved: Saved, code: Code) -> Posterior | Ensemble:
    result: Posterior | Ensemble
    if "members" in saved:
        result = Ensemble([_built(member, code) for member in saved["members"]], saved["weights"])
    else:
        family = unpack(saved, code)
        result = Posterior(family.model, family)
        result.history = History(**saved["history"])
        result.units = None if saved["units"] is None else Units(**saved["units"])
    result.calibration, result.metadata = saved["calibration"], saved["metadata"]
    return result
