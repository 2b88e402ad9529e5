"""Settle which manifest a run works under: before its model has loaded if that can be done, and again after."""

from collections.abc import Callable

from shardrun.config.settings import Settings
from shardrun.inputs.decode.images import IMAGE_GLOBS
from shardrun.job.kind import Job
from shardrun.job.protocol.in_place import notice_foreign_placeholders
from shardrun.job.protocol.manifest import Manifest
from shardrun.job.protocol.session import Session
from shardrun.models.spec import ModelSpec
from shardrun.runner import run_manifest
from shardrun.worker.messages import Ready


class ManifestAgreement:
    def __init__(
        self,
        session: Session,
        settings: Settings,
        spec: ModelSpec,
        source: str,
        start_claiming: Callable[[Manifest, bool], None],
    ) -> None:
        """`start_claiming` is also told whether the manifest must be registered before anything is listed."""
        self._session, self._settings, self._spec, self._storage = session, settings, spec, session.storage
        self._start_claiming, self._is_claiming = start_claiming, False
        self.recorded = Manifest.read(session.storage)
        self._own = run_manifest.before_loading(settings, spec, source, self.recorded, session.storage.location)
        self.reusable = run_manifest.reusable(settings, spec, self._own, session.storage)

    @property
    def handler_was_edited(self) -> bool:
        return self.recorded is not None and self.recorded.source != self._own.source

    def before_loading(self) -> None:
        """If this run matches the job's manifest, the items can be found without loading the model."""
        settings, spec, session, recorded, own = self._settings, self._spec, self._session, self.recorded, self._own
        known = [] if recorded else [job for _, job in self.reusable]
        if recorded and session.registration.agrees(recorded, own):
            session.beat.model, known = recorded.digest, [recorded]
        if assumed := next(filter(None, (run_manifest.assuming(own, settings, spec, job) for job in known)), None):
            self._own, session.assumed, session.joined = assumed, assumed, recorded
            self._claim(register_first=bool(recorded and session.registration.ends_a_mix(recorded)))
        if outline := spec.outline:
            self.after_loading(Ready(outline.suffix, outline.include, None, None, "", 1, False))
        elif spec.reads_only_files and Job(self._storage, own).gives_rows:
            self.after_loading(Ready(".json", IMAGE_GLOBS, None, None, "", 1, False))  # planning will refuse it

    def after_loading(self, ready: Ready) -> None:
        assumed, session = self._own, self._session
        self._own = own = run_manifest.after_loading(assumed, self._settings, ready)
        before = self.recorded or session.assumed
        agrees = before is None or session.registration.agrees(before, own)
        rewrites = not agrees or bool(before and not session.assumed and session.registration.ends_a_mix(before))
        session.joined = (session.joined or self.recorded) if agrees else None
        if not self.recorded and self._settings.placeholder != "empty" and self._storage.raw.holds_empty_placeholders:
            notice_foreign_placeholders(self._storage, Job(self._storage, own).source.naming.suffix)
        session.manifest = own
        if rewrites or not self._is_claiming or (assumed.include, assumed.shape) != (own.include, own.shape):
            self._claim(register_first=rewrites)

    def _claim(self, register_first: bool) -> None:
        self._is_claiming = True
        self._start_claiming(self._own, register_first)
