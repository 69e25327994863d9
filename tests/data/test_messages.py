import pickle
import warnings

import pytest

from pyrobcnn.messages import Message, for_command_line, option

ADVICE = "Pass " + option("image_size") + " or " + option("task", "regression") + ", for '--x {y}'."


def test_each_user_gets_their_own_wording():
    error = pickle.loads(pickle.dumps(ValueError(ADVICE)))
    assert str(error) == "Pass image_size= or task='regression', for '--x {y}'."
    assert for_command_line(error) == "Pass --image-size or --task regression, for '--x {y}'."


def test_a_warning_carries_both_wordings():
    with pytest.warns(UserWarning, match="Pass header=False") as caught:
        warnings.warn("Pass " + Message("header=False", "--no-header"), stacklevel=1)
    assert for_command_line(caught[0].message) == "Pass --no-header"


@pytest.mark.parametrize("error", [ValueError("plain"), OSError(2, "No such file"), MemoryError()])
def test_other_errors_are_unchanged(error):
    assert for_command_line(error) == str(error)
