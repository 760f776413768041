"""A server in a process of its own on loopback, and the real `openai` client for it."""

import contextlib
import http.client
import os
import signal
import socket
import subprocess
import sys
import time

import openai

START_SECONDS = 300


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def kvstore_command(model, *flags):
    return [sys.executable, "-m", "kvstore", "serve", "--model", model, "--device", "cpu", *flags]


@contextlib.contextmanager
def serving(command, log_path):
    with serving_process(command, log_path) as (client, _):
        yield client


@contextlib.contextmanager
def serving_process(command, log_path):
    """Run `command` with a `--port`, until it is healthy. Afterwards stop it as a service manager would."""
    port = free_port()
    with open(log_path, "ab") as log, openai.DefaultHttpxClient(trust_env=False) as direct:
        arguments = [*map(str, command), "--port", str(port)]
        process = subprocess.Popen(arguments, stdout=log, stderr=log, start_new_session=True)
        try:
            deadline = time.monotonic() + START_SECONDS
            while not _is_healthy(port):
                assert process.poll() is None and time.monotonic() < deadline, log_path.read_text()[-3000:]
                time.sleep(0.2)
            url = f"http://127.0.0.1:{port}/v1"
            client = openai.OpenAI(base_url=url, api_key="unused", http_client=direct, max_retries=0, timeout=3600)
            yield client, process
            if process.returncode is None:
                process.terminate()
                assert process.wait(60) in (0, -signal.SIGTERM), log_path.read_text()[-3000:]
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()


def _is_healthy(port):
    with contextlib.closing(http.client.HTTPConnection("127.0.0.1", port)) as connection:
        try:
            connection.request("GET", "/health")
            return connection.getresponse().status == 200
        except (OSError, http.client.HTTPException):
            return False
