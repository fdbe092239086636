import json

import yaml

from tests.analysis.builders import build_two_service_requests
from tests.support.daemon_process import SUPPORT_RULES
from tests.support.procedures import generate_runs


def test_doctor_gives_same_report_for_files_and_store(cli, tmp_path):
    (tmp_path / "t.pb").write_bytes(b"".join(build_two_service_requests()))
    cli("import", "t.pb", "--rules", SUPPORT_RULES)

    file_output = cli("doctor", "t.pb", "--rules", SUPPORT_RULES, "--format", "json")
    store_output = cli("doctor", "--format", "json")
    text = cli("doctor", "--service", "sparse", "--write-rules", "new.yaml").stdout

    assert json.loads(file_output.stdout) == json.loads(store_output.stdout)
    assert "unevaluable   precondition needs arguments" in text
    assert "forbidden: delete_customer" in text
    assert yaml.safe_load((tmp_path / "new.yaml").read_text())["rules"][0]["except"] == ["pay"]
    assert "already exists" in cli("doctor", "--write-rules", "new.yaml", status=2).stderr


def test_doctor_writes_rules_that_separate_runs_by_success(cli, tmp_path):
    (tmp_path / "runs.jsonl").write_text("\n".join(map(json.dumps, generate_runs(0, 60))))
    arguments = "doctor", "runs.jsonl", "--success", "labels.success"

    assert "--success needs --write-rules" in cli(*arguments, status=2).stderr
    assert "estimate for new tasks" in cli(*arguments, "--write-rules", "new.yaml").stderr

    cli("check", "runs.jsonl", "--rules", "new.yaml")
    cli("check", "runs.jsonl", "--rules", "new.yaml", "--strict", status=1)
