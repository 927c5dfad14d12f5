import os
import subprocess
import sys


def test_telemetry_is_off_before_onnx_runtime_can_start():
    env = {name: value for name, value in os.environ.items() if not name.startswith("ORT_")}
    program = (
        "import os, sys, maskrt.cli; "
        "print(os.environ['ORT_DISABLE_TELEMETRY'], 'onnxruntime' in sys.modules)"
    )
    env["PYTHONPATH"] = os.pathsep.join(sys.path)
    assert subprocess.check_output([sys.executable, "-c", program], env=env).split() == [
        b"1",
        b"False",
    ]
