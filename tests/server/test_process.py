"""`kvstore serve` as a process: its log, its memory, signals and restarts."""

import re
import resource
import signal
import sys

import psutil
import pytest

from tests.server.running import refused, user, wait_until
from tests.support.servers import kvstore_command, serving_process

SECRET = "The vault opens with 482913. " * 10


def ask(client, folder, text, **options):
    return client.chat.completions.create(model=str(folder), messages=user(text), **{"max_tokens": 8} | options)


def test_sigterm_finishes_running_answers_and_their_prefixes_outlive_the_server(folder, tmp_path):
    command = kvstore_command(folder, "--prefix-cache-dir", tmp_path / "prefixes")
    with serving_process(command, log := tmp_path / "log") as (client, process):
        first = ask(client, folder, "Hello")
        wait_until(lambda: re.search(rf"so far: 0 reused, {first.usage.prompt_tokens} read", log.read_text()))
        with refused("messages"):
            ask(client, folder, SECRET * 2)
        stream = ask(client, folder, SECRET, max_tokens=100, stream=True)
        process.terminate()
        choices = [chunk.choices[0] for chunk in stream]
        assert choices[-1].finish_reason == "length" and process.wait(60) == 0
    with serving_process(command, log) as (client, process):
        again = ask(client, folder, SECRET, max_tokens=100)
        process.send_signal(signal.SIGINT)
        assert process.wait(60) == 130
    assert again.choices[0].message.content == "".join(each.delta.content or "" for each in choices)
    assert again.usage.prompt_tokens_details.cached_tokens > again.usage.prompt_tokens - 33  # all its whole blocks
    assert "482913" not in log.read_text() and "Traceback" not in log.read_text()


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux can limit a running process")
def test_a_body_of_100_mb_is_refused_under_a_smaller_cap_on_memory(folder, tmp_path):
    with serving_process(kvstore_command(folder), tmp_path / "log") as (client, process):
        before = ask(client, folder, "Hello").choices[0].message.content
        cap = psutil.Process(process.pid).memory_info().data + 50 * 10**6
        resource.prlimit(process.pid, resource.RLIMIT_DATA, (cap, cap))
        with refused(None, "4,000,000 bytes", 413):
            ask(client, folder, "a" * 10**8)
        with refused(None, "4,000,000 bytes", 413):  # with no length to tell in advance
            client.post("/completions", content=(b" " * 10**6 for _ in range(100)), cast_to=object)
        assert ask(client, folder, "Hello").choices[0].message.content == before
