from pathlib import Path

import pytest
import yaml

from autonode.errors import InputError
from autonode.families.registry import FAMILIES
from autonode.tuning.space import Choice, Range, load_space


def load_space_text(text):
    Path("space.yaml").write_text(text)
    return load_space("space.yaml")


def test_default_space_has_every_family_and_node_size_ranges():
    space = load_space()
    assert space.keys() == FAMILIES.keys()
    for name in ("depth", "total_trees", "layers", "tree_dim", "learning_rate"):
        assert isinstance(space["node"].parameters[name], Range)


def test_paper_space_starts_from_the_published_default():
    expected = {"layers": 1, "total_trees": 2048, "depth": 6, "learning_rate": 1e-3, "head": "mean", "mixes": 0}
    assert expected.items() <= load_space("paper")["node"].get_initial_configs(1000)[0].items()


def test_file_overrides_only_the_families_that_it_lists():
    space = load_space_text("node:\n  learning_rate: {low: 1e-4, high: 1e-2, log: true}\n  depth: [3, 4]\n")
    assert space["node"].parameters["learning_rate"] == Range(1e-4, 1e-2, pytest.approx(1e-3), log=True)
    assert space["node"].parameters["depth"] == Choice((3, 4), 3)
    assert space["node"].parameters["layers"] == Choice((1,), 1)
    assert space["xgboost"] == load_space()["xgboost"]


@pytest.mark.parametrize(("row_count", "depths"), [(500, [4, 3, 5]), (50_000, [4, 5, 3]), (500_000, [6, 5, 3])])
def test_initial_configs_depend_on_the_row_count(row_count, depths):
    starts = "starts: [{depth: 5}], small_table_starts: [{depth: 3}], large_table: {depth: 6}"
    space = load_space_text(f"node: {{depth: [4, 3, 5, 6], {starts}}}")
    assert [config["depth"] for config in space["node"].get_initial_configs(row_count)] == depths


@pytest.mark.parametrize("name", ["default", "paper"])
def test_saved_space_round_trips(name):
    space = load_space(name)
    assert load_space_text(yaml.safe_dump({family: each.to_yaml_data() for family, each in space.items()})) == space


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("node: [", "as YAML"),
        ("", "mapping"),
        ("forest: {}", "'forest' is not a family"),
        ("node: 3", "should map"),
        ("node: {dept: 3}", "no parameter 'dept'"),
        ("node: {depth: 2.5}", "node.depth should be an integer from 1 to 12"),
        ("node: {depth: {low: 5, high: 3}}", "low <= high"),
        ("node: {depth: {low: 3}}", "both low and high"),
        ("node: {depth: {low: 3, high: 5, step: 2}}", "unknown key 'step'"),
        ("node: {depth: {low: 3, high: 5, default: 8}}", "default 8"),
        ("node: {depth: []}", "at least one choice"),
        ("node: {dropout: {low: 0, high: 0.5, log: true}}", "above 0 with log"),
        ("node: {head: big}", "one of mean, linear"),
        ("node: {learning_rate: .nan}", "should be a number"),
        ("node: {small_table_starts: {depth: 5}}", "lists of mappings"),
        ("node: {depth: [3, 4], starts: [{depth: 5}]}", "outside the space"),
    ],
)
def test_invalid_file_error_names_the_file_and_the_cause(text, cause):
    with pytest.raises(InputError, match=rf"space\.yaml.*{cause}"):
        load_space_text(text)
