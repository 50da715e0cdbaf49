"""A real S3-compatible server for a test, and a client for it that shares no code with distrain."""

import http.client
import os
import subprocess
import sys
import uuid
from pathlib import Path

KEY, SECRET = "testkey", "test/secret+42"


class S3:
    """A context that runs the server. `environment` points a client at it, and at no other host or credentials."""

    def __enter__(self):
        import botocore.config
        import botocore.session

        command = [sys.executable, "-P", Path(__file__).with_name("s3_server.py")]
        self._process = subprocess.Popen(
            command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, env=os.environ | _ALONE
        )
        self.port = int(self._process.stdout.readline())
        endpoint = f"http://127.0.0.1:{self.port}"
        self.environment = _ALONE | {"AWS_ENDPOINT_URL": endpoint, "AWS_ENDPOINT_URL_S3": endpoint}
        config = botocore.config.Config(proxies={}, defaults_mode="legacy")
        self.client = botocore.session.Session().create_client(
            "s3", "us-east-1", endpoint_url=endpoint, aws_access_key_id=KEY, aws_secret_access_key=SECRET, config=config
        )
        return self

    def __exit__(self, *_):
        self._process.kill()
        self._process.communicate()

    def set_mode(self, mode):
        connection = http.client.HTTPConnection("127.0.0.1", self.port, timeout=30)
        connection.request("GET", f"/_mode/{mode}")
        connection.getresponse().read()
        connection.close()

    def new_bucket(self):
        name = f"bucket-{uuid.uuid4().hex[:8]}"
        self.client.create_bucket(Bucket=name)
        return Bucket(self, name)


_ALONE = {
    "AWS_ACCESS_KEY_ID": KEY,
    "AWS_SECRET_ACCESS_KEY": SECRET,
    "AWS_DEFAULT_REGION": "us-east-1",
    "AWS_EC2_METADATA_DISABLED": "true",
    "AWS_CONFIG_FILE": os.devnull,
    "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
    "AWS_MAX_ATTEMPTS": "1",
    "no_proxy": "127.0.0.1",
}


class Bucket:
    def __init__(self, server, name):
        self.server, self.name, self.url = server, name, f"s3://{name}"
        self.url_with_keys = f"s3://{KEY}:{SECRET}@{name}"
        self._client = server.client

    def keys(self, prefix=""):
        pages = self._client.get_paginator("list_objects_v2").paginate(Bucket=self.name, Prefix=prefix)
        return [entry["Key"] for page in pages for entry in page.get("Contents", ())]

    def get(self, key):
        return self._client.get_object(Bucket=self.name, Key=key)["Body"].read()

    def put(self, key, content):
        self._client.put_object(Bucket=self.name, Key=key, Body=content)

    def delete(self, key):
        self._client.delete_object(Bucket=self.name, Key=key)

    def steps(self, run):
        """Those of a run's checkpoints that have their manifest."""
        manifests = [key for key in self.keys(f"{run}/checkpoints/") if key.endswith("/manifest.json")]
        return sorted(int(key.split("/")[-2].removeprefix("step-")) for key in manifests)
