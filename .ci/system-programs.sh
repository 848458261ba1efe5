# Installs the programs that the device and page tests need. Source it as root on Debian; a second run changes nothing.

if [ ! -x /usr/sbin/sshd ] || ! command -v ssh >/dev/null || ! command -v chromium >/dev/null; then
    apt-get update -qq
    DEBIAN_FRONTEND=noninteractive apt-get install -y -qq --no-install-recommends \
        openssh-client openssh-server chromium fonts-dejavu-core
fi
mkdir -p /run/sshd # sshd needs it when started by root, and only its service creates it

# JetPack 4's Python, with the last releases of ONNX, ONNX Runtime and Pillow that run on it.
export EDGEPRUNE_TEST_PYTHON36=/opt/edgeprune-python36/bin/python
if [ ! -x "$EDGEPRUNE_TEST_PYTHON36" ]; then
    micromamba create -y -q -p /opt/edgeprune-python36 -c conda-forge python=3.6 numpy pip
fi
if ! "$EDGEPRUNE_TEST_PYTHON36" -c "import onnx, onnxruntime, PIL" 2>/dev/null; then
    "$EDGEPRUNE_TEST_PYTHON36" -m pip install -q --only-binary :all: onnx==1.11.0 onnxruntime==1.10.0 pillow==8.4.0
fi

# JetPack 6's Python, on which the tests install the harness.
export EDGEPRUNE_TEST_PYTHON310=/opt/edgeprune-python310/bin/python
if [ ! -x "$EDGEPRUNE_TEST_PYTHON310" ]; then
    micromamba create -y -q -p /opt/edgeprune-python310 -c conda-forge python=3.10
fi
