"""Secrets are hidden in the forms in which people write them, and everything else stays readable."""

import json

import pytest

from distrain.recipe import load_recipe
from distrain.recipe.saved import changes, moves, saved_form, shareable_form
from distrain.runtime.secrets import HIDDEN, redact, redact_shell

RECIPE = {"output_dir": "out", "model": {"path": "base"}, "data": {"train": "rows.jsonl"}, "train": {"steps": 1}}
WITH_A_PASSWORD = """\
export WANDB_API_KEY=hunter2
export GITHUB_PAT=hunter2
export github_token='hunter2 hunter2'
export HF_TOKEN="hunter2$hunter2"
export HF_TOKEN=${HF_TOKEN:-hunter2}
export AWS_SECRET_ACCESS_KEY=hunter2/hunter2+hunter2
export OPENAI_KEY_2=hunter2,hunter2
PGPASSWORD=hunter2 psql -h db
MYSQL_PWD=hunter2; DB_PASS=hunter2; SSHPASS=hunter2
export REGISTRY_AUTH=hunter2 apiKey=hunter2
export https_proxy=http://me:hunter2@hunter2@proxy:3128
export TOKEN=$(echo hunter2 | base64 -d)
setenv HF_TOKEN hunter2
--export=ALL,MY_SECRET=hunter2,OTHER=1
curl -H "Authorization: Bearer hunter2" https://example.invalid
curl -H 'authorization: token hunter2' https://example.invalid
curl --header "PRIVATE-TOKEN: hunter2" -H "X-Api-Key:hunter2" https://example.invalid
curl -u me:hunter2 https://example.invalid
curl -sSu "me:hunter2" https://example.invalid
curl --user me:hunter2 https://example.invalid
curl -d '{"password": "hunter2"}' "https://example.invalid/?private_token=hunter2"
curl -X POST https://hooks.slack.com/services/T0/B0/hunter2
wget --http-password=hunter2 https://example.invalid
git clone https://oauth2:hunter2@example.invalid/a.git
git config --global github.token hunter2
docker login -u me -p hunter2 example.invalid
podman login --password hunter2 example.invalid
echo hunter2 | docker login -u me --password-stdin
printf '%s' "hunter2" | apptainer registry login --password-stdin docker://example.invalid
docker login --password-stdin <<< hunter2
echo -n 'hunter2' > ~/.cache/huggingface/token
echo "machine example.invalid login me password hunter2" >> ~/.netrc
echo hunter2 | kinit me
sshpass -p hunter2 scp a b:
mysql -u me -phunter2
redis-cli -h db -a hunter2
wandb login --relogin hunter2
wandb login --host https://example.invalid hunter2
hf auth login --token hunter2
az login --service-principal --client-secret hunter2
aws configure set aws_secret_access_key hunter2
rclone config create store s3 secret_access_key hunter2
apptainer remote login -t hunter2
npm config set //example.invalid/:_authToken hunter2
python -c "import wandb; wandb.login(key='hunter2')"
python -c "from huggingface_hub import login; login('hunter2')"
export GH=ghp_hunter2hunter2hunter2
use glpat-hunter2hunter2hunter2 sk-proj-hunter2hunter2hunter2
export W=0hunter2hunter2hunter2hunter2""".splitlines()
WITHOUT = """\
module load cuda
module load cuda/12.4 gcc/13 openmpi keyring
export NCCL_SOCKET_IFNAME=ib0
export TOKENIZERS_PARALLELISM=false MAX_TOKENS=512 HF_HUB_DISABLE_IMPLICIT_TOKEN=1
export PATH=/opt/spack/gcc-13-w2kq5rj7xn3mzp4vb6c8d9fh/bin:$PATH PYTHONPATH=src
export HF_TOKEN=$MY_TOKEN WANDB_API_KEY="${KEY}"
export HF_TOKEN=$(cat ~/.hf_token)
export HF_TOKEN_PATH=/home/me/token GOOGLE_APPLICATION_CREDENTIALS=/home/me/key.json
export PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True
mkdir -p /scratch/DATE_KEY=2024/ && cd /scratch/DATE_KEY=2024/
source .venv/bin/activate
echo "starting on $(hostname)" | tee -a log
echo "$TOKEN" | docker login -u me --password-stdin example.invalid
curl -H "Authorization: Bearer $TOKEN" -u "me:$PASSWORD" https://example.invalid
git clone https://me:$TOKEN@example.invalid/a.git
wandb login --relogin $WANDB_API_KEY
pip install git+https://example.invalid/a.git@0123456789abcdef0123456789abcdef01234567
--gres=gpu:h100:8
--mail-user=me@example.invalid
-p gpu""".splitlines()


@pytest.mark.parametrize("line", WITH_A_PASSWORD)
def test_a_password_in_a_shell_line_is_hidden(line):
    hidden = redact_shell(line)
    assert "hunter2" not in hidden and HIDDEN in hidden
    assert hidden[:3] == line[:3] and redact_shell(hidden) == hidden


@pytest.mark.parametrize("line", WITHOUT)
def test_other_shell_lines_stay_readable(line):
    assert redact_shell(line) == line


@pytest.mark.parametrize(
    "secret", ["OPENAI_KEY=hunter2", "github_pat=hunter2", "AWS_SECRET_ACCESS_KEY=a/hunter2", "Bearer hunter2"]
)
def test_a_named_secret_in_a_log_line_is_hidden(secret):
    assert "hunter2" not in redact(f"Cannot run 'export {secret}'")


def test_a_url_that_was_taken_for_a_path_is_hidden():
    assert redact("There is no s3:/key:hunter2@bucket/run.") == "There is no s3:/<hidden>@bucket/run."


def test_what_is_shared_holds_no_shell_line_and_still_loads():
    recipe = load_recipe(RECIPE | {"slurm": {"setup": ["unlock hunter2"], "args": ["--comment=hunter2"], "time": 5}})
    shared = shareable_form(recipe)
    assert "hunter2" not in json.dumps(shared) and load_recipe(shared).slurm.time == "5"
    assert changes(shared, saved_form(recipe)) == []


@pytest.mark.parametrize("path", ["DATE_KEY=2024/a.jsonl", "/lake/TOKEN=en/api_key=3/a.jsonl", "sk-web-2024-cleaned/a"])
def test_paths_are_left_alone(path):
    recipe = load_recipe(RECIPE | {"model": {"path": path}, "data": {"train": path}})
    assert json.dumps(saved_form(recipe)).count(path) == 2
    assert redact(f"Reading {path}: 3 rows") == f"Reading {path}: 3 rows"


def test_a_path_that_an_older_release_hid_is_no_change():
    stored = saved_form(load_recipe(RECIPE | {"data": {"train": f"lake/DATE_KEY={HIDDEN}"}}))
    assert moves(stored, saved_form(load_recipe(RECIPE | {"data": {"train": "lake/DATE_KEY=2024/a.jsonl"}}))) == {}
    assert list(moves(stored, saved_form(load_recipe(RECIPE)))) == ["data.train.0.path"]
