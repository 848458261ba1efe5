"""Files to and from the device. Each is sent once, by content hash, and a cut transfer is resumed."""

from pathlib import Path

from edgeprune import progress
from edgeprune.agent.store import file_digest
from edgeprune.device.process import AgentProcess
from edgeprune.files import atomic

BLOCK_BYTES = 2 << 20


def upload(agent: AgentProcess, path: Path) -> str:
    """The file's path on the device."""
    digest, size = file_digest(str(path)), path.stat().st_size
    place = agent.call("expect", digest=digest)
    offset = place["offset"]
    if offset is None:
        return place["path"]
    with path.open("rb") as file, progress.bar(f"Sending {path.name}", size) as advance:
        file.seek(offset)
        last = False
        while not last:
            block = file.read(BLOCK_BYTES)
            last = len(block) < BLOCK_BYTES
            agent.call("upload", block, digest=digest, offset=offset, last=last)
            offset += len(block)
            advance(offset)
    return place["path"]


def download(agent: AgentProcess, device_path: str, path: Path) -> None:
    with atomic(path) as scratch, scratch.open("wb") as file:
        while block := agent.call("download", path=device_path, offset=file.tell(), size=BLOCK_BYTES)[0]:
            file.write(block)
