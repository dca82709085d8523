from pathlib import Path

from tests.cases.server import serve_bytes
from tests.cases.workspace import SUSPECTS, VERIFY, workspace_fixture  # noqa: F401
from tests.keys.authority import Authority, needs_openssl


def test_commit_can_be_repeated_and_shows_no_secret(workspace):
    first, second = (workspace.run("commit --key acme.key") for _ in range(2))
    published = first[1] + Path("acme.key.commitment.txt").read_text()
    assert first == second
    assert published.count(workspace.key.commitment) == 2
    assert workspace.key.secret.hex() not in published
    assert "It has no timestamp" in published


@needs_openssl
def test_a_timestamp_is_unchecked_without_a_root_certificate(workspace, tmp_path):
    authority = Authority(tmp_path / "authority")
    with serve_bytes(authority.reply) as url:
        assert "Its timestamp, dated" in workspace.run(f"commit --key acme.key --authority {url}")[1]
    workspace.run(f"verify {SUSPECTS}:predict_marked_text {VERIFY} --out case")
    workspace.run("export case --out case.zip")
    assert "NOT CHECKED" in workspace.run("recheck case.zip --key acme.key")[1]
    exit_code, stdout, _ = workspace.run("recheck case.zip --key acme.key --root authority/root.pem")
    assert (exit_code, "the key existed by" in stdout) == (0, True)
