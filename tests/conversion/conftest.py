import pytest


@pytest.fixture(autouse=True)
def user_folder(workspace, tmp_path, monkeypatch):
    """Each test works in an empty folder of the user's, with empty nnU-Net folders."""
    (tmp_path / "user").mkdir()
    monkeypatch.chdir(tmp_path / "user")
