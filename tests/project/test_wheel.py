import os
import subprocess
import sys
import zipfile
from pathlib import Path

ROOT = Path(__file__).parents[2]
PROGRAM = """
import trackmetrics as tm
metrics = tm.multiclass_metrics(3)
metrics.update([[2.0, 0, 0], [0, 3, 1], [0, 0, 5]], [0, 2, 2])
metrics.log_to("run", phase="val", epoch_end=True)
print(tm.__file__, tm.replay("run") == metrics.avg, sep="\\n")
"""


def test_wheel_contains_only_the_package_and_logs_outside_the_checkout(tmp_path):
    subprocess.run([sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", tmp_path], cwd=ROOT, check=True)
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        wheel.extractall(tmp_path / "site")
        assert {name.split("/")[0].split("-")[0] for name in wheel.namelist()} == {"trackmetrics"}
        assert "trackmetrics/py.typed" in wheel.namelist()
    environment = os.environ | {"PYTHONPATH": str(tmp_path / "site")}
    output = subprocess.check_output(
        [sys.executable, "-c", PROGRAM], cwd=tmp_path, env=environment, text=True, timeout=120
    )
    assert output.splitlines() == [str(tmp_path / "site/trackmetrics/__init__.py"), "True"]
    assert len(list((tmp_path / "run").rglob("*.png"))) == 4
