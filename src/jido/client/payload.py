"""What is sent for a saved result: nothing that could name a person, a host or a file.

jido's own values are sent as they are. Text that came from elsewhere is never edited, only
withheld whole, so that no part of it survives and no sentence is garbled.
"""

import hashlib
import re
from pathlib import Path
from typing import Any

from pydantic_core import to_json

from jido.analysis.health.verdict import health_of
from jido.analysis.opening import result_in
from jido.analysis.operator_kinds import public_name
from jido.analysis.scoring.ornn_reports import to_report
from jido.analysis.scoring.score import score
from jido.client.reasons import public_reason
from jido.errors import JidoError
from jido.hardware.scrub import HIDDEN, public_variables
from jido.schema import ornn, store
from jido.schema.record import Record
from jido.schema.result import Result

_UUID = re.compile(r"\b(GPU|MIG)-[0-9a-f]{8}[0-9a-f-]*", re.IGNORECASE)
# The kernel's own paths say nothing of anybody.
_PATH = re.compile(
    r"(?<![\w./:~)\]-])(?:~|\.{1,2})?/(?!(?:dev|proc|sys)/)[\w.]|\b[A-Za-z]:\\|\\\\\w|\w://"
)
_CHECKS = ("pre-flight", "post-flight")
_OWN_NOTICES = re.compile(
    "contended|few_samples|drift|near_empty_call|above_ceiling|oversubscribed|partly_measured"
    "|call_time_contended|host_work|no_kernels"
    "|printed|output_converted|events_missed_work|wrong_elsewhere|host_copies|unchecked|weak_check"
    "|slow_build|no_original|random_calibration|large_error|low_agreement|profiler_overhead"
    "|budget|needs_inputs|thin_margin|no_batch|first_step|not_listed|no_driver|no_runtime"
    "|cpu_only_pytorch|wrong_pytorch_build|driver_too_old|cpu_quota|power_saving_governor|less_work"
    "|blas_held_back|order_assumed|mixed_models|small_shared_memory|fatal\\w*"
    "|ecc_\\w+|remap_\\w+|beyond_repair|needs_reset|failed_readings|throttled|hot|link_errors"
    "|other_tenant|power_capped|narrow_pcie_link|dead_link|few_links|slice"
    "|no_shapes|earlier_work|several_gpus|one_length|not_largest"
    "|port_\\w+|slow_port|no_gpudirect|iommu_translates|acs_on"
    "|wrong_answers|suspect_answers|failed_requests|backlog|client_limited|uneven|no_usage"
    "|output_length|prompt_length|prefix_cache|not_streamed|bundled_tokens|other_host"
    "|below_estimate"
)
"""Their messages quote nothing but numbers and facts that the result holds anyway."""

_PRIVATE_KEY = re.compile(
    r"(^|_)(host_?name|host|node|node_?name|user|user_?name|serial(_number)?|ip|token|key)$",
    re.IGNORECASE,
)
_ORNN_NAMES = ("name", "cpu_model", "os_info", "report_id", "artifact")
_ONE_WORD = re.compile(r"[\w.:+-]{0,64}")
_IP_ADDRESS = re.compile(r"(\d{1,3}\.){3}\d{1,3}(:\d+)?|.*::.*")


def scrub_result(document: dict[str, Any], result: Result) -> dict[str, Any]:
    """`result` is what `document` was read as. Nothing that a figure follows from is touched."""
    clean: dict[str, Any] = _known_part("", document, result)
    _hide_files(clean)
    if clean.get("node"):
        clean["node"] = HIDDEN
    for case in clean.get("results", ()):
        if case.get("mode") == "external":  # The program's own words.
            case["implementation"] = None
        if case.get("kernels") and (case.get("mode") == "custom" or not case.get("built_in")):
            case["kernels"] = []
    if result.profile:
        if result.profile.from_trace:  # PyTorch names a trace's file after its host.
            clean["profile"]["model"] = "a saved trace"
        for row, read in zip(clean["profile"]["operators"], result.profile.operators, strict=True):
            row.update(op=public_name(read), layers=[])
    if result.qualification:
        if result.qualification.options.storage:
            clean["qualification"]["options"]["storage"] = HIDDEN
        _retell(clean["qualification"], Result.model_validate(clean))
    return clean


def _known_part(key: str, value: Any, read: Any) -> Any:
    """Without the fields that this release does not know, since nobody can say what they hold."""
    if isinstance(read, Record):
        own = {k: _known_part(k, v, vars(read)[k]) for k, v in value.items() if k in vars(read)}
        return _with_public_text(own, value)
    if isinstance(value, dict):
        return {_without_uuids(k): _known_part(k, v, read.get(k)) for k, v in value.items()}
    if isinstance(value, list) and key != "samples_s":
        return [_known_part(key, *pair) for pair in zip(value, read, strict=True)]
    return _name(key, value) if isinstance(value, str) else value


def _with_public_text(own: dict[str, Any], given: dict[str, Any]) -> dict[str, Any]:
    """For one record, whose `given` form still has the whole text."""
    if own.get("reason") and own.get("section") not in _CHECKS:
        reason = public_reason(given["reason"], given.get("status"))
        own["reason"] = reason.text
        if "case_id" in own:
            own["reason_code"] = reason.code
    if own.get("not_replayed"):
        own["not_replayed"] = public_reason(given["not_replayed"]).text
    if "message" in own and not _OWN_NOTICES.fullmatch(own["code"]):
        what = own["code"].replace("_", " ").capitalize()
        own["message"] = f"{what}: {public_reason(given['message']).text}."
    if "loops" in own and "reasons" in own:  # A CPU's ceilings.
        own["reasons"] = {key: public_reason(text).text for key, text in given["reasons"].items()}
    if "available" in own and own.get("devices"):
        own["devices"] = {
            place: text if text == "ok" else public_reason(text).text
            for place, text in given["devices"].items()
        }
    if "variables" in own:
        public = public_variables(given["variables"])
        own["variables"] = {name: _without_uuids(value) for name, value in public.items()}
    return own


def _retell(qualification: dict[str, Any], clean: Result) -> None:
    """Findings and the scores' notes quote reasons, so they are worded again from public ones."""
    if scores := qualification.get("scores"):
        scores["notes"] = score(clean, clean.qualified.scores.profile).notes
    worded = health_of(clean).findings
    for stated in (qualification.get("health") or {}).get("findings", ()):
        key = stated["code"], stated.get("device")
        if same := next((each for each in worded if (each.code, each.device) == key), None):
            worded.remove(same)
            stated["message"] = same.message


def _hide_files(document: dict[str, Any]) -> None:
    settings = document["settings"]
    for file in (*settings.get("kernel", ()), *settings.get("op", ())):
        file["path"] = HIDDEN
    for program in settings.get("external", ()):
        program["command"] = [HIDDEN]
    if load := settings.get("load"):
        load["url"], load["model"] = HIDDEN, None
        load["inputs"] = load.get("inputs") and HIDDEN
    if load := document.get("load"):
        load["server"]["host"] = HIDDEN
    if "env" in settings:
        settings["env"] = dict.fromkeys(settings["env"], HIDDEN)
    if model := settings.get("model"):
        model["models"] = [each["name"] for each in document.get("models", ())]
        if model.get("inputs"):
            model["inputs"] = [HIDDEN]
        if model.get("quality"):
            model["quality"] = HIDDEN


def scrub_report(value: Any, key: str = "") -> Any:
    """An ornn-bench report holds other tools' output, so only names and single words stay."""
    if isinstance(value, dict):
        return {_without_uuids(k): scrub_report(v, k) for k, v in value.items()}
    if isinstance(value, list):
        return [scrub_report(each, key) for each in value]
    if value and _PRIVATE_KEY.search(key):
        return HIDDEN
    if not (value and isinstance(value, str)):
        return value
    if key in ("error", "reason", "score_status_detail"):
        return public_reason(value).text
    plain = _ONE_WORD.fullmatch(value) and not _IP_ADDRESS.fullmatch(value)
    return _name(key, value) if plain or key in _ORNN_NAMES or "version" in key else HIDDEN


def _name(key: str, value: str) -> str:
    if key.endswith("uuid"):
        return value and _pseudonym(value)
    return HIDDEN if _PATH.search(value) else _without_uuids(value)


def _without_uuids(text: str) -> str:
    return _UUID.sub(lambda match: _pseudonym(match[0]), text)


def _pseudonym(identifier: str) -> str:
    """The same each time, so that a GPU can be followed without being named."""
    return "id-" + hashlib.sha256(f"jido {identifier}".encode(errors="replace")).hexdigest()[:16]


def payload(path: Path, as_ornn: bool) -> bytes:
    document = store.read_json(path)
    result = result_in(document, path)
    # The finished run would have the same id, and a stored run is never replaced.
    if not (result.complete or ornn.is_report(document)):
        raise JidoError(f"{path} is unfinished. Finish it with jido {result.kind} --resume.")
    try:
        if ornn.is_report(document):
            clean = scrub_report(document)
        else:
            clean = scrub_result(document, result)
            if as_ornn:
                clean = to_report(Result.model_validate(clean)).model_dump(mode="json")
        return to_json(clean, inf_nan_mode="null")
    except (ValueError, RecursionError) as error:
        raise JidoError(
            f"{path} cannot be sent: it is nested too deeply, or has broken text."
        ) from error
