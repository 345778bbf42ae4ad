"""Shards in which every document is another, and a server for them that can break."""

import json
import threading
from contextlib import contextmanager
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

SHARDS = 6
EACH = 60  # documents


def document(number):
    return f"Story {number} is of a cat and {number * 7} dogs."


def write_shards(folder, record=lambda number: {"text": document(number)}):
    folder.mkdir()
    for shard in range(SHARDS):
        lines = [json.dumps(record(shard * EACH + index)) + "\n" for index in range(EACH)]
        (folder / f"part-{shard:02}.jsonl").write_text("".join(lines))
    return folder


def shrink_blocks(patch):
    """So that these shards make many."""
    patch.setattr("looplm.data.stream_reader.BLOCK_CHARACTERS", 4000)
    patch.setattr("looplm.data.store.HEAD_CHARACTERS", 14000)


class _Handler(SimpleHTTPRequestHandler):
    def copyfile(self, source, output):
        self.server.fetched.append(self.path)
        data = source.read()
        if self.path in self.server.broken:  # at the end of a line, where only the length shows it
            data = data[: data.index(b"\n") + 1]
        output.write(data)

    def log_message(self, *_):
        pass


@contextmanager
def serving(folder):
    with ThreadingHTTPServer(("127.0.0.1", 0), partial(_Handler, directory=folder)) as server:
        server.broken = set()
        server.fetched = []
        server.source = f"http://127.0.0.1:{server.server_port}/part-{{00..{SHARDS - 1:02}}}.jsonl:streaming=true"
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()
