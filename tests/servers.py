"""The trackers' own servers, on loopback."""

import gzip
import json
import os
import shutil
import signal
import socket
import subprocess
import sys
import threading
import time
import urllib.request
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from mlflow import MlflowClient

from tests import trackers


class Server:
    """Runs from the start of a ``with`` block to its end. It can be killed and started again in between."""

    health = ""

    def __init__(self, directory):
        with socket.create_server(("127.0.0.1", 0)) as free:
            self.port = free.getsockname()[1]
        self.directory, self.uri = directory, f"http://127.0.0.1:{self.port}"

    def __enter__(self):
        self.start()
        return self

    def __exit__(self, *error):
        self.kill()

    def start(self):
        self.process = subprocess.Popen(
            [sys.executable, "-m", *self.command.split(), "--host", "127.0.0.1", "--port", str(self.port)],
            cwd=self.directory,
            env=os.environ | {"MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false", "MLFLOW_MODEL_CATALOG_URI": ""},
            start_new_session=True,
        )
        try:
            while self.process.poll() is None:
                with suppress(OSError), urllib.request.urlopen(f"{self.uri}/{self.health}", timeout=5):
                    return
                time.sleep(0.1)
            raise RuntimeError(f"{self.command} did not start")
        except BaseException:
            self.kill()
            raise

    def signal(self, number):
        os.killpg(self.process.pid, number)

    def kill(self):
        if self.process.poll() is None:
            self.signal(signal.SIGKILL)
        self.process.wait()


class MLflowServer(Server):
    command, health = "mlflow server --workers 1 --backend-store-uri sqlite:///mlflow.db", "health"

    def __init__(self, directory):
        super().__init__(directory)
        MlflowClient(trackers.get_mlflow_uri()).search_experiments()
        shutil.copy(trackers.get_mlflow_uri().removeprefix("sqlite:///"), directory / "mlflow.db")

    def create_tracker(self, directory):
        client = MlflowClient(self.uri)
        return trackers.MLflow(
            directory, client, client.create_run(client.create_experiment(str(directory))).info.run_id
        )


class TensorBoardServer(Server):
    command = "tensorboard.main --logdir . --load_fast false"


class WandbServer(ThreadingHTTPServer):
    """A mock of the W&B backend. It stores each run's history and summary, and serves them to a resume and the API."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _WandbHandler)
        self.uri = f"http://127.0.0.1:{self.server_port}"
        self.rows, self.summaries = {}, {}
        self.stale_summary_ids = set()  # The runs whose summary lags behind their history.

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=(0.05,), daemon=True).start()
        return self

    def __exit__(self, *error):
        self.shutdown()
        self.server_close()

    def store_files(self, run_id, files):
        self.rows[run_id] += map(json.loads, files.get("wandb-history.jsonl", {}).get("content", []))
        for summary in files.get("wandb-summary.json", {}).get("content", []):
            if run_id not in self.stale_summary_ids:
                self.summaries[run_id] = summary

    def answer_query(self, query, variables):
        run_id = variables.get("name") or variables.get("runName") or variables.get("run")
        project = {"id": "1", "name": "project", "entity": {"id": "1", "name": "entity"}}
        run = None
        if "upsertBucket" in query and run_id:
            self.rows.setdefault(run_id, [])
        if run_id in self.rows:
            rows = self.rows[run_id]
            first_step, end_step = variables.get("minStep", 0), variables.get("maxStep", len(rows))
            run = {
                "id": run_id,
                "name": run_id,
                "displayName": run_id,
                "state": "finished",
                "project": project,
                "config": "{}",
                "wandbConfig": '{"t": 1}',
                "summaryMetrics": self.summaries.get(run_id, "{}"),
                "historyLineCount": len(rows),
                "eventsLineCount": 0,
                "logLineCount": 0,
                "historyTail": json.dumps([json.dumps(row) for row in rows[-1:]]),
                "eventsTail": "[]",
                "historyKeys": {"lastStep": len(rows) - 1},
                "history": [json.dumps(row) for row in rows[first_step:end_step]],
                "parquetHistory": {"parquetUrls": [], "liveData": [{"_step": 0}]},
            }
        return {
            "upsertBucket": {"bucket": run or {"id": "1", "name": "", "project": project}, "inserted": True},
            "model": project | {"bucket": run},
            "project": project | {"run": run},
            "viewer": {"id": "1", "entity": "entity", "username": "entity", "flags": "{}", "teams": {"edges": []}},
            "serverInfo": {"features": []},
            "createRunFiles": {"runID": "1", "uploadHeaders": [], "files": []},
        }


class _WandbHandler(BaseHTTPRequestHandler):
    def do_POST(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        body, reply = gzip.decompress(body) if body.startswith(b"\x1f\x8b") else body, {}
        if self.path.endswith("file_stream"):
            self.server.store_files(self.path.split("/")[-2], json.loads(body).get("files", {}))
        elif self.path.endswith("graphql"):
            request = json.loads(body)
            reply = {"data": self.server.answer_query(request["query"], request.get("variables") or {})}
        data = json.dumps(reply).encode()
        self.send_response(200)
        self.send_header("Content-Length", str(len(data)))
        self.end_headers()
        self.wfile.write(data)

    def log_message(self, *arguments):
        pass
