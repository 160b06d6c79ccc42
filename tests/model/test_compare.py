import json

import pytest
from tables import fit_model, make_frame

import autonode
from autonode.cli import main


@pytest.mark.parametrize(("kind", "metric"), [("regression", "rmse"), ("binary", "roc_auc")])
def test_only_a_significantly_better_candidate_is_promoted(kind, metric, capsys):
    fit_model(make_frame(kind, 300)[["size", "y"]]).save("weak")  # fewer rows, so its target has another scale
    fit_model(make_frame(kind)).save("strong")
    make_frame(kind, seed=1).to_parquet("new.parquet")

    def run_compare(*arguments):
        return main(["compare", *arguments, "new.parquet", "--metric", metric])

    assert run_compare("--json", "weak", "strong") == 0
    result = json.loads(capsys.readouterr().out)
    scores = [autonode.load(name).evaluate("new.parquet")["metrics"][metric] for name in ("weak", "strong")]
    assert [result["current"], result["candidate"]] == pytest.approx(scores)
    assert result["interval"][0] < scores[1] - scores[0] < result["interval"][1]
    assert (run_compare("strong", "weak"), run_compare("strong", "strong")) == (3, 3)
    output = capsys.readouterr().out
    assert "B is worse" in output
    assert "B - A is 0.000 (95% interval 0.000 to 0.000): not significant." in output
    assert run_compare("--tolerance", "1e-6", "strong", "strong") == 0


def test_models_with_different_tasks_are_rejected():
    models = [fit_model(make_frame(kind)) for kind in ("binary", "regression")]
    with pytest.raises(autonode.InputError, match="different targets or tasks"):
        autonode.compare(*models, make_frame())
