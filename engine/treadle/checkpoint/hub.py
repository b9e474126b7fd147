"""Calls to the Hugging Face hub. Imported only when something has to be downloaded."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, Self

from huggingface_hub import errors, hf_hub_download, model_info
from huggingface_hub.utils._xet import abort_xet_session

from treadle.checkpoint.files import HubUnreachableError
from treadle.errors import CheckpointError
from treadle.events import Loading, OnLoading

LOOK_UP_TIMEOUT_S = 15


def look_up(model: str, revision: str) -> tuple[str, set[str]]:
    """The commit that a branch or commit stands for, and the names of its files."""
    with _explained(model):
        # Unlike a download, this does not retry for half a minute when there is no network.
        info = model_info(model, revision=revision, timeout=LOOK_UP_TIMEOUT_S)
    return str(info.sha), {file.rfilename for file in info.siblings or ()}


def download(model: str, commit: str, names: list[str], on_loading: OnLoading) -> None:
    with _explained(model):
        sizes = [hf_hub_download(model, name, revision=commit, dry_run=True).file_size or 0 for name in names]
    done, total = 0, sum(sizes)

    def advance(count: int) -> None:
        nonlocal done
        done = min(done + count, total)
        try:
            on_loading(Loading("download", done, total))
        except Exception as error:
            # Xet only prints what its callback raises, and goes on.
            abort_xet_session()  # type: ignore[no-untyped-call]
            raise _AbortedError(error) from None

    for name, size in zip(names, sizes, strict=True):
        end = done + size
        with _explained(model):
            advance(0)
            hf_hub_download(model, name, revision=commit, tqdm_class=_progress_bar(advance))
            if done != end:  # the cache had the content already, under another commit
                advance(end - done)


class _AbortedError(Exception):
    """Carries the progress callback's own exception past the handling of network faults."""

    def __init__(self, reason: Exception):
        self.reason = reason


def _progress_bar(advance: Callable[[int], None]) -> Any:
    """A class that stands in for tqdm, whose lock cannot be made while Textual holds standard error."""

    class ProgressBar:
        total = 0

        def __init__(self, **options: object):
            pass

        def __enter__(self) -> Self:
            return self

        def update(self, count: int = 1) -> None:
            advance(count)

        def _ignore(self, *arguments: object, **options: object) -> None:
            pass

        # With `update_transfer` here, a Xet download does not count its bytes again on a second bar.
        update_transfer = set_transfer_postfix_str = set_postfix_str = refresh = close = __exit__ = _ignore

    return ProgressBar


@contextmanager
def _explained(model: str) -> Iterator[None]:
    try:
        yield
    except _AbortedError as aborted:
        raise aborted.reason from None
    except errors.RevisionNotFoundError:
        raise CheckpointError(f"{model} has no such branch, tag or commit") from None
    except errors.GatedRepoError:
        raise CheckpointError(
            f"{model} is gated: ask for access on its hub page, then run `hf auth login` or set HF_TOKEN"
        ) from None
    except (errors.RepositoryNotFoundError, errors.HFValidationError):
        raise CheckpointError(
            f"there is no folder or hub model named {model} (for a private one, run `hf auth login`)"
        ) from None
    except Exception as error:  # the client lets those of its HTTP library, of Xet and of the disk through
        reason = str(error).strip().partition("\n")[0].removesuffix(": None.") or type(error).__name__
        raise HubUnreachableError(
            f"{model} is no folder, is not fully cached, and cannot be downloaded from the hub: {reason}"
        ) from None
