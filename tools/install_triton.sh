#!/bin/sh
# Installs a real Triton server, with the Python backend only and this checkout's maskrt, into a
# new virtual environment. It needs uv and Linux on x86-64, but no GPU.
#
#   tools/install_triton.sh DIRECTORY
#   MASKRT_TRITON_SERVER=DIRECTORY/tritonserver pytest tests/export/test_triton.py
set -eu
directory=$(realpath "${1:?pass the directory to install into}")
python=$directory/bin/python
uv venv --quiet --allow-existing --python python3 "$directory"
uv pip install --quiet --python "$python" nvidia-pytriton --editable "$(dirname "$0")/.."

packages=$("$python" -c 'import sysconfig; print(sysconfig.get_path("purelib"))')
libraries=$("$python" -c 'import sysconfig; print(sysconfig.get_config_var("LIBDIR"))')
version=$("$python" -c 'import sysconfig; print(sysconfig.get_python_version())')
server=$packages/pytriton/tritonserver
cp "$server/python_backend_stubs/$version/triton_python_backend_stub" "$server/backends/python/"
cat > "$directory/tritonserver" <<SCRIPT
#!/bin/sh
export LD_LIBRARY_PATH="$packages/nvidia_pytriton.libs:$libraries"
export PATH="$directory/bin:\$PATH"  # the backend uses the environment of the first python3
exec "$server/bin/tritonserver" --backend-directory="$server/backends" "\$@"
SCRIPT
chmod +x "$directory/tritonserver"
