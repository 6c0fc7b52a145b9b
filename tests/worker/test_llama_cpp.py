"""The command that sets llama.cpp up, and what the doctor says of it."""

import functools
import io
import json
import os
import subprocess
import tarfile
import threading
import zipfile
from http.server import HTTPServer, SimpleHTTPRequestHandler

import pyarrow as pa

from core.settings import Settings
from tests.support.llama_cpp import installed
from tests.support.stack import TUNERY
from worker.doctor.checks.llama_cpp import check_llama_cpp


def set_up(folder, *options):
    environment = os.environ | {"TUNERY_LLAMA_CPP": str(folder)}
    command = [*TUNERY, "setup", "llama.cpp", "--json", *options]
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    return done.returncode, json.loads(done.stdout)


def test_the_doctor_reports_the_version_or_what_is_missing(tmp_path):
    [finding] = check_llama_cpp(Settings(llama_cpp=tmp_path))
    assert finding.status == "fail" and "convert_hf_to_gguf.py is missing" in finding.detail
    [finding] = check_llama_cpp(Settings(llama_cpp=installed()))
    assert finding.status == "ok" and "b9222" in finding.detail


def test_a_folder_with_other_files_is_left_alone(tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    code, result = set_up(tmp_path)
    assert code == 1 and "did not put there" in result["error"]["message"]
    assert [path.name for path in tmp_path.iterdir()] == ["notes.txt"]


def test_a_package_with_another_hash_is_refused_and_nothing_stays(tmp_path):
    (packages := tmp_path / "mirror" / "linux-64").mkdir(parents=True)
    tarfile.open(fileobj=(empty := io.BytesIO()), mode="w").close()
    with zipfile.ZipFile(packages / "llama.cpp-9222-cpu_mkl_h261e0c4_0.conda", "w") as package:
        package.writestr("pkg-other.tar.zst", pa.compress(empty.getvalue(), "zstd", asbytes=True))
    handler = functools.partial(SimpleHTTPRequestHandler, directory=tmp_path)
    with HTTPServer(("127.0.0.1", 0), handler) as mirror:
        threading.Thread(target=mirror.serve_forever, daemon=True).start()
        url = f"http://127.0.0.1:{mirror.server_port}/mirror"
        code, result = set_up(tmp_path / "box" / "llama.cpp", "--channel", url)
        mirror.shutdown()
    assert code == 1 and "pinned SHA-256" in result["error"]["message"]
    assert list((tmp_path / "box").iterdir()) == []
