"""Reading the JSON files of a folder, or of a hub id, which may have a subfolder and a revision."""

import json
import re
from pathlib import Path
from typing import NamedTuple

from offcheck.importing import BadInput, read_text
from offcheck.models.recipe import Unbuildable
from offcheck.wire import Json

_ID = re.compile(r"(\w[\w.-]*(?:/\w[\w.-]*)?)((?:/\w[\w.-]*)*)(?:@(refs/\w+/[^/]+|[^/@]+)((?:/\w[\w.-]*)*))?")


class Address(NamedTuple):
    repository: str
    subfolder: str
    revision: str | None

    def below(self, file: str) -> str:
        return f"{self.subfolder}/{file}".lstrip("/")


def address_of(source: str) -> Address | None:
    """`ORG/NAME`, `ORG/NAME/SUBFOLDER`, and either with `@REVISION`. None for a path."""
    parts = _ID.fullmatch(source)
    if not parts or Path(source).exists() or source.endswith(".json"):
        return None
    return Address(parts[1], (parts[2] + (parts[4] or "")).lstrip("/"), parts[3])


def file_of(source: str, *names: str, needed: bool = False) -> Path | None:
    """The first of these files that it has. If one is `needed`, an outage is not taken for its lack."""
    if Path(source).is_dir():
        return next((Path(source, name) for name in names if Path(source, name).is_file()), None)
    if not (address := address_of(source)):
        raise BadInput(f"there is no file or folder {source}")
    from huggingface_hub import errors, hf_hub_download

    unreached = False
    for name in names:
        try:
            return Path(hf_hub_download(address.repository, address.below(name), revision=address.revision))
        except errors.EntryNotFoundError as error:
            is_missing = getattr(getattr(error.__cause__, "response", None), "status_code", None) == 404
            unreached |= isinstance(error, errors.LocalEntryNotFoundError) and not is_missing
        except Exception as error:
            reason = " ".join(line for line in str(error).splitlines()[:3] if line)
            raise BadInput(f"{source} is no folder, and the hub does not give it: {reason}") from error
    if unreached and needed:
        raise Unbuildable(f"{source} is no folder, and the hub cannot be reached")
    return None


def json_of(source: str, name: str) -> Json | None:
    return parse(file) if (file := file_of(source, name)) else None


def parse(file: Path) -> Json:
    try:
        config = json.loads(read_text(file))
    except ValueError as error:
        raise BadInput(f"{file} is not JSON: {error}") from error
    if not isinstance(config, dict):
        raise BadInput(f"{file} holds no JSON object")
    return config
