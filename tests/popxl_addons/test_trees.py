import copy
import pickle

import pytest

import popxl
from popxl_addons.dot_tree import DotTree, to_mapping
from popxl_addons.named_replica_grouping import NamedReplicaGrouping, get_ild_replica_grouping
from popxl_addons.named_tensors import NamedTensors
from tests.building import refused


def test_every_form_of_key_finds_the_same_leaf():
    tree = DotTree.from_dict({"a.b": 1, "a.c": 2, 10: 3, 2: 4})
    assert tree.a.b == tree["a.b"] == tree.get("a").get("b") == 1
    assert (tree[10], tree["2"], tree[-1], tree[-9]) == (3, 4, 3, 4)
    assert "a.c" in tree and 2 in tree and "a.b.c" not in tree and -2 not in tree
    assert (tree.keys(), tree.len(), tree.len_flat()) == (["a", "10", "2"], 3, 4)
    assert tree.unpack() == (["10", "2", "a.b", "a.c"], [3, 4, 1, 2])
    assert DotTree.pack(*tree.unpack()).to_dict() == tree.to_dict()
    assert DotTree()
    with pytest.raises(AttributeError, match="keys are"):
        _ = tree.missing
    with pytest.raises(KeyError, match="'b', 'c'"):
        tree["a.missing"]
    with pytest.raises(TypeError):
        iter(tree)


@pytest.mark.parametrize("key", [-1, "a", "a.other"])
def test_bad_and_used_keys_are_refused(key):
    with refused(ValueError):
        DotTree.from_dict({"a.b": 1}).insert(key, 2)


@pytest.mark.parametrize("order", [1, -1])
def test_a_leaf_may_stand_beside_longer_keys(order):
    leaves = dict([("t.a", 1), ("t.a.b", 2), ("t.a.b.c", 3), ("t.a.d.e", 4)][::order])
    tree = DotTree.from_dict(leaves)
    assert list(tree.to_dict().items()) == list(leaves.items())
    assert (tree.t.a, tree["t.a.b"], tree.t["a.b.c"], tree["t.a.d"].e) == (1, 2, 3, 4)
    assert sorted(tree.t.keys()) == ["a", "a.b", "a.b.c", "a.d"]
    for twin in (tree.copy(), DotTree(t=DotTree.pack(tree.t.keys(), tree.t.values()))):
        assert twin.to_dict() == leaves
    assert tree.filter_keys(["t.a"]).to_dict() == {"t.a": 1}
    with refused(ValueError, "already in use"):
        DotTree.pack(["t", "t.a"], [tree.t, 5])
    assert (tree.pop("t.a"), tree.t.a.b, tree.pop("t.a.b.c"), tree.pop("t.a.b")) == (1, 2, 3, 2)
    tree.insert("t.a.d.e.f", 5, overwrite=True)
    assert tree.to_dict() == {"t.a.d.e": 4, "t.a.d.e.f": 5}


def test_a_subtree_is_shared_until_a_dotted_key_overwrites_it():
    child = DotTree()
    parent = DotTree(child=child)
    child.insert("x", 1)
    assert parent.child.x == 1
    parent.insert("child.y", 2, overwrite=True)
    assert parent.to_dict() == {"child.x": 1, "child.y": 2} and child.to_dict() == {"x": 1}
    parent.insert("child", 3, overwrite=True)
    assert parent.to_dict() == {"child": 3}


def test_copies_share_no_nodes():
    tree = DotTree(a=DotTree(b=1), empty=DotTree())
    updated = DotTree()
    updated.update(tree)
    merged = DotTree.from_dict({"a": tree.a, "a.c": 2})
    for twin in (tree.copy(), updated, copy.deepcopy(tree), pickle.loads(pickle.dumps(tree))):
        assert twin.pop("a.b") == 1 and twin.keys() == ["a", "empty"]
    assert tree.to_dict() == {"a.b": 1} and merged.to_dict() == {"a.b": 1, "a.c": 2}
    with refused(ValueError, "already in use"):
        updated.update(tree)
    tree._clear()
    assert tree.keys() == ["a", "empty"] and not tree.to_dict()


def test_trees_pair_and_filter_by_name():
    tree = DotTree.from_dict({"a.b": 1, "a.c": 2, "d": 3})
    assert to_mapping(tree, DotTree.from_dict({"d": "x", "a.c": "y", "e": "z"})) == {2: "y", 3: "x"}
    assert tree.filter_keys(["d", "a.c"]).map(str).to_dict() == {"d": "3", "a.c": "2"}
    with refused(ValueError, "already in use"):
        tree.filter_keys(["d", "d"])


def test_tensors_are_sorted_by_their_own_names(ir):
    z, y = popxl.variable(1, name="z"), popxl.variable(2, name="y")
    tree = NamedTensors(a=z, b=y)
    assert tree.tensors == (y, z)
    assert tree.remap({z: y, y: z}).named_tensors == {"a": y, "b": z}


def test_groupings_are_cut_to_a_link_domain(monkeypatch):
    ir = popxl.Ir(replication=16)
    with ir.main_graph:
        assert get_ild_replica_grouping() == ir.replica_grouping()
        monkeypatch.setenv("POPLAR_TARGET_OPTIONS", '{"ipuLinkDomainSize": "4"}')
        assert get_ild_replica_grouping(ir.replica_grouping(stride=2)) == ir.replica_grouping(2, 2)
        assert NamedReplicaGrouping.build_groups(["a.b"], ir.replica_grouping(8)).a.b.stride == 8
        with refused(ValueError, "stride"):
            get_ild_replica_grouping(ir.replica_grouping(stride=8))
        monkeypatch.setenv("POPLAR_TARGET_OPTIONS", "{")
        with refused(ValueError, "JSON"):
            get_ild_replica_grouping()
