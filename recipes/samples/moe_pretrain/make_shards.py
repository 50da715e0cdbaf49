"""Writes shards/: 24 files of Python's own code, of which one was saved in the wrong encoding."""

import sysconfig
from pathlib import Path

BAD = 15

Path("shards").mkdir(exist_ok=True)
for number, module in enumerate(sorted(Path(sysconfig.get_path("stdlib"), "asyncio").glob("[a-z]*.py"))[:24]):
    text = module.read_text(encoding="utf-8")[:8000]
    if number == BAD:
        text = text.encode()[:1600].decode("utf-16-le", errors="ignore")
    Path(f"shards/{number:02}.txt").write_text(text, encoding="utf-8")
