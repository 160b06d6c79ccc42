import json
import re
import subprocess
import sys
from pathlib import Path

import pytest
from tables import fit_model, make_frame

from autonode.tracking.pyfunc_package import write_pyfunc_package

PREDICT_WITHOUT_AUTONODE = """
import importlib, json, sys
sys.modules["autonode"] = None  # as if it were not installed
code_directory, loader_name, data_directory = sys.argv[1:]
sys.path.insert(0, code_directory)
served = importlib.import_module(loader_name)._load_pyfunc(data_directory)
assert type(served).__module__.startswith("autonode_")
assert not {"ray", "optuna", "mlflow", "torch"} & sys.modules.keys()
print(json.dumps(served.predict("rows.parquet")["proba_yes"].tolist()))
"""


def test_the_package_predicts_with_only_its_own_copy_of_the_code():
    frame = make_frame()
    frame[:5].to_parquet("rows.parquet")
    (model := fit_model(frame)).save("saved")
    package = write_pyfunc_package(model, Path("saved"), "run", Path("output"))
    [loader_name] = re.findall(r"loader_module: (\S+)", (package / "MLmodel").read_text())
    command = [sys.executable, "-c", PREDICT_WITHOUT_AUTONODE, package / "code", loader_name, package / "data/saved"]
    output = subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout
    assert json.loads(output) == pytest.approx(model.predict_proba(frame[:5])["yes"].tolist())
