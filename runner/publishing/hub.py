"""Publishes a folder to the Hugging Face hub, in private unless told otherwise."""

import glob
import logging
import shlex
from pathlib import Path

from runner.core.errors import Refusal, RunFailed
from runner.runs.opening import QUANTIZATION_FILE

log = logging.getLogger(__name__)

# Left from an earlier upload, one of these would be loaded in place of the new weights, or on top of them.
WEIGHTS = ("adapter_config.json", "adapter_model.safetensors", "model.safetensors", "model.safetensors.index.json")
COMPANIONS = ("chat_template.jinja", QUANTIZATION_FILE)


class Repository:
    """A model repository on the hub, which need not exist yet."""

    def __init__(self, name: str, *, public: bool) -> None:
        """Look the repository up, and refuse what would stop the upload before the work of the export is done."""
        from huggingface_hub import HfApi, get_token
        from huggingface_hub.errors import HFValidationError, RepositoryNotFoundError
        from huggingface_hub.utils import validate_repo_id

        try:
            validate_repo_id(name)
        except HFValidationError as error:
            raise Refusal(f"--push takes a repository as OWNER/NAME. {error}") from error
        if get_token() is None:
            raise Refusal("--push needs a token that may write. Run `hf auth login`, or set HF_TOKEN.")

        self._api = HfApi()
        self.public = public
        self._files: list[str] = []  # those that it already holds
        try:
            user = self._api.whoami()["name"]
            self.name = name
            if "/" not in name:
                self.name = f"{user}/{name}"
            info = self._api.model_info(self.name)
        except RepositoryNotFoundError:
            return
        # The client has no one class for a refused token and a failed connection.
        except Exception as error:
            raise Refusal(
                f"The hub cannot be asked about {name}: {_error_sentence(error)} Check your login."
            ) from error

        if not info.private and not public:
            raise Refusal(f"{self.name} exists and is public. Add --public to upload there, or name a new repository.")
        if info.private and public:
            raise Refusal(f"{self.name} exists and is private. Remove --public, or make it public on the hub first.")
        self._files = [file.rfilename for file in info.siblings or []]

    def upload(self, folder: Path, names: list[str]) -> str:
        """Upload the files `names` of `folder`, creating the repository if needed, and return its URL.

        Refuse if the repository holds another model's files, which would be loaded instead.
        """
        stale = [name for name in self._files if name in (*WEIGHTS, *COMPANIONS) and name not in names]
        if stale and set(names) & set(WEIGHTS):
            raise Refusal(
                f"{self.name} holds {stale[0]} of another model, which would be loaded instead of this one. The export "
                f"is in {folder}. Delete that file on the hub, then run: {self._upload_command(folder)}"
            )
        listing = "".join(f"\n  {name} ({(folder / name).stat().st_size:,} bytes)" for name in names)
        log.info("Uploading to %s:%s", self.name, listing)
        try:
            address = self._api.create_repo(self.name, private=not self.public, exist_ok=True)
            self._api.upload_folder(
                repo_id=self.name,
                folder_path=folder,
                allow_patterns=[glob.escape(name) for name in names],
                commit_message="Upload with Espalier",
            )
        except Exception as error:
            raise RunFailed(
                f"The upload failed: {_error_sentence(error)} The export is whole. To try again, run: "
                f"{self._upload_command(folder)}"
            ) from error
        return str(address)

    def _upload_command(self, folder: Path) -> str:
        """Return the shell command with which the user can upload the folder."""
        words = ["hf", "upload", self.name, str(folder), "."]
        if not self.public:
            words.append("--private")
        return shlex.join(words)


def _error_sentence(error: Exception) -> str:
    """Return the error's message, or else its type, as one short line that ends in a full stop."""
    message = " ".join(str(error).split())[:300].rstrip(".")
    return f"{message or type(error).__name__}."
