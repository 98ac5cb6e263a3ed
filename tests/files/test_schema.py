"""What is stored follows from the schemas, and names nothing private."""

import copy
import io
import pickle

import numpy as np
import pytest

import gpuknn
from gpuknn._core.files.errors import CorruptedError
from gpuknn._core.files.schema import CHECKED, Array, Integer, Record, held_bytes
from tests.helpers.model_files import MODELS, Parts, assert_same_answers, fitted, rows
from tests.helpers.pickle_cases import CASES

QUERIES = rows(3, seed=1)


def modules_named_by(thing):
    modules = set()

    class Recorder(pickle.Unpickler):
        def find_class(self, module, name):
            modules.add(module)
            return super().find_class(module, name)

    Recorder(io.BytesIO(pickle.dumps(thing))).load()
    return {module for module in modules if module.partition(".")[0] == "gpuknn"}


def keys_in(node):
    if isinstance(node, dict):
        return set(node).union(*map(keys_in, node.values()))
    return set().union(*map(keys_in, node)) if isinstance(node, list) else set()


@pytest.mark.parametrize("name", MODELS)
def test_a_used_model_stores_no_private_name(device, name, tmp_path):
    model = fitted(name)
    assert_same_answers(model, model, QUERIES)  # which fills its caches
    assert modules_named_by(model) in ({"gpuknn.cluster"}, {"gpuknn.neighbors"})
    assert model.__getstate__().keys() == {*model.get_params(), "__gpuknn__"}
    model.save(tmp_path / "model")
    assert not [key for key in keys_in(Parts(tmp_path / "model").header) if key.startswith("_")]


@pytest.mark.parametrize("name", ["functions", "plans", "ragged", "unfitted"])
def test_other_pickles_name_only_public_modules(name):
    modules = modules_named_by(CASES[name]())
    assert modules and not [module for module in modules if "._" in module]


def test_a_renamed_attribute_is_found_by_its_field():
    before = Record(dict, {"count": Integer(1, attr="_n")})
    after = Record(dict, {"count": Integer(1, attr="_n_rows")})
    state = before.dump(type("Model", (), {"_n": 3}), np.asarray)
    assert after.load(state, CHECKED, "state") == {"_n_rows": 3}


def test_one_declaration_gives_the_checks_and_the_size():
    schema = {"n": Integer(1), "links": Array([np.int32], ("n",), below="n")}
    model = type("Model", (), {"n": 2, "links": np.array([1, 2], np.int32)})
    record = Record(dict, schema)
    assert held_bytes(schema, model) == 8
    with pytest.raises(CorruptedError, match=r"state.links must be within \[0, 1\], but holds 2"):
        record.load(record.dump(model, np.asarray), CHECKED, "state")


def test_a_copy_shares_the_structure_and_a_deep_copy_does_not(device):
    index = fitted("ivf-flat")
    assert copy.copy(index)._fitted is index._fitted
    assert copy.deepcopy(index)._fitted is not index._fitted


def test_a_private_attribute_of_a_users_is_pickled_and_not_saved(tmp_path):
    model = fitted("nearest")
    model._mine, model.structure = 1, "a note"
    twin = pickle.loads(pickle.dumps(model))
    assert (twin._mine, twin.structure) == (1, "a note")
    with pytest.raises(ValueError, match=r"cannot be saved.*_mine is unknown"):
        model.save(tmp_path / "model")
    del model._mine
    model.save(tmp_path / "model")
    assert gpuknn.load(tmp_path / "model").structure == "a note"
