import subprocess

import pytest

from autonode.families.registry import import_family
from autonode.pipeline import precompile
from autonode.tuning.options import parse_options


@pytest.fixture
def processes(monkeypatch):
    started, start_process = [], subprocess.Popen

    def record_process(*arguments, **options):
        started.append(start_process(*arguments, **options))
        return started[-1]

    monkeypatch.setattr(subprocess, "Popen", record_process)
    return started


@pytest.mark.parametrize(("options", "expected"), [({}, 1), ({"families": "lightgbm"}, 0), ({"address": "auto"}, 0)])
def test_an_empty_cache_starts_a_compiler_for_local_node_fits_and_stops_it(processes, monkeypatch, options, expected):
    monkeypatch.setattr(precompile, "is_cached", lambda _: False)
    with precompile.precompile_node(parse_options(options)):
        assert [process.poll() for process in processes] == [None] * expected
    assert None not in [process.poll() for process in processes]


def test_a_filled_cache_starts_no_compiler(request):
    import_family("node").warm_up()
    processes = request.getfixturevalue("processes")
    with precompile.precompile_node(parse_options({})):
        assert not processes
