"""Hub models, against a mock hub and an empty cache."""

import json
import shutil

import pytest
from huggingface_hub import constants, hf_api
from tqdm import tqdm

from formats.ggufs import write_gguf
from mock_hub import COMMIT, MockHub
from tiny_families import make_family
from tiny_models import make_tiny_llama
from treadle import CheckpointError
from treadle.checkpoint import Checkpoint

NAME = "tests/tiny"


@pytest.fixture(scope="module")
def published(tmp_path_factory):
    folder = make_tiny_llama(tmp_path_factory.mktemp("published"), shards=2, vocab_size=300)
    (folder / "onnx").mkdir()
    for name in ("onnx/model.onnx", "consolidated.safetensors", "pytorch_model.bin"):
        (folder / name).write_text(name)
    return folder


@pytest.fixture
def hub(published, tmp_path, monkeypatch):
    server = MockHub()
    server.repositories[NAME] = published
    server.cache = tmp_path / "cache" / "models--tests--tiny"
    # The client reads its environment once, on import.
    monkeypatch.setattr(hf_api.api, "endpoint", server.url)
    monkeypatch.setattr(constants, "ENDPOINT", server.url)
    template = server.url + "/{repo_id}/resolve/{revision}/{filename}"
    monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(server.cache.parent))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
    yield server
    server.stop()


def shards_of(folder):
    return sorted(folder.glob("model-*.safetensors"))


def test_weights_are_downloaded_only_when_asked_for_with_progress_in_bytes(hub, published, monkeypatch):
    monkeypatch.setattr(tqdm, "get_lock", None)  # as inside a Textual app, making a bar now fails
    progress = []
    checkpoint = Checkpoint.open(NAME, progress.append)
    assert all(name.endswith(".json") and not name.startswith("model") for name in hub.downloads)

    hub.downloads.clear()
    assert checkpoint.tensors().content_hash == Checkpoint.open(str(published)).tensors().content_hash
    assert hub.downloads == ["model.safetensors.index.json", *(path.name for path in shards_of(published))]
    total = sum(path.stat().st_size for path in shards_of(published))
    done = [event.done for event in progress if (event.stage, event.total) == ("download", total)]
    assert done == sorted(done)
    assert (done[0], done[-1]) == (0, total)


def test_a_cached_model_opens_without_a_request(hub, model_copy):
    hub.repositories["tests/unsharded"] = model_copy
    for name in hub.repositories:
        shapes = Checkpoint.open(name).tensors().shapes
        hub.requests.clear()
        assert Checkpoint.open(name).tensors().shapes == shapes
        assert hub.requests == []


def test_a_commit_that_the_hubs_client_cached_opens_with_no_network(hub):
    Checkpoint.open(NAME).tensors()
    shutil.rmtree(hub.cache / "refs")
    hub.stop()
    assert Checkpoint.open(f"{NAME}@{COMMIT}").tensors().shapes


def test_a_cache_that_lists_the_repository_opens_without_a_request(hub, published):
    Checkpoint.open(NAME).tensors()
    shutil.rmtree(hub.cache / ".no_exist")
    (hub.cache / "trees").mkdir(exist_ok=True)
    listing = {"format_version": 1, "files": {path.name: {} for path in published.iterdir()}}
    (hub.cache / "trees" / f"{COMMIT}.json").write_text(json.dumps(listing))
    hub.requests.clear()
    Checkpoint.open(NAME).tensors()
    assert hub.requests == []


def test_a_cache_with_no_record_of_absent_files_opens_with_no_network(hub):
    shapes = Checkpoint.open(NAME).tensors().shapes
    shutil.rmtree(hub.cache / ".no_exist")
    hub.stop()
    assert Checkpoint.open(NAME).tensors().shapes == shapes


@pytest.mark.parametrize("stop_at", ["tokenizer.json", "model-00001"])
def test_an_aborted_download_is_completed_next_time(hub, published, stop_at):
    def abort(progress):
        if any(name.startswith(stop_at) for name in hub.downloads):
            raise TimeoutError("the caller's own")

    with pytest.raises(TimeoutError, match="the caller's own"):
        Checkpoint.open(NAME, abort).tensors()
    checkpoint = Checkpoint.open(NAME)
    assert checkpoint.tokenizer.template
    assert checkpoint.tensors().content_hash == Checkpoint.open(str(published)).tensors().content_hash


def test_an_unknown_model_is_named(hub):
    with pytest.raises(CheckpointError, match="no folder or hub model named tests/unknown"):
        Checkpoint.open("tests/unknown")


def test_a_gated_model_says_how_to_get_access(hub):
    hub.gated.add(NAME)
    with pytest.raises(CheckpointError, match=r"is gated.*hf auth login"):
        Checkpoint.open(NAME)


def test_no_network_is_reported_for_whatever_is_not_cached(hub):
    checkpoint = Checkpoint.open(NAME)
    hub.stop()
    with pytest.raises(
        CheckpointError, match="tests/other is no folder, is not fully cached, and cannot be downloaded"
    ):
        Checkpoint.open("tests/other")
    with pytest.raises(
        CheckpointError, match="tests/tiny is no folder, is not fully cached, and cannot be downloaded"
    ):
        checkpoint.tensors()


def test_a_repository_without_weights_is_refused(hub, model_copy):
    (model_copy / "model.safetensors").rename(model_copy / "tf_model.h5")
    hub.repositories[NAME] = model_copy
    with pytest.raises(CheckpointError, match="has no weights"):
        Checkpoint.open(NAME).tensors()


def test_a_gguf_file_is_chosen_by_name_or_ending_and_then_opens_offline(hub, tmp_path):
    source, folder = make_family(tmp_path / "source", "llama"), tmp_path / "files"
    folder.mkdir()
    for kind in "F16", "BF16":
        write_gguf(source, folder / f"tiny-{kind}.gguf", kind)
    hub.repositories[NAME] = folder
    with pytest.raises(
        CheckpointError, match=r"as in tests/tiny/tiny-BF16.gguf: tiny-BF16.gguf, tiny-F16.gguf"
    ):
        Checkpoint.open(NAME)
    expected = Checkpoint.open(str(folder / "tiny-F16.gguf")).tensors().content_hash
    assert Checkpoint.open(f"{NAME}:f16").tensors().content_hash == expected
    assert hub.downloads == ["tiny-F16.gguf"]
    with pytest.raises(CheckpointError, match="name one of"):
        Checkpoint.open(f"{NAME}:Q9")
    hub.stop()
    for name in f"{NAME}:F16", f"{NAME}/tiny-F16.gguf":
        assert Checkpoint.open(name).tensors().content_hash == expected


def test_a_branch_is_asked_for_and_cached_apart(hub):
    Checkpoint.open(f"{NAME}@4.0bpw")
    assert "/revision/4.0bpw" in hub.requests[0]
    assert [path.name for path in (hub.cache / "refs").iterdir()] == ["4.0bpw"]
