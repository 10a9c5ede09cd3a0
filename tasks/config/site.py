"""The settings of `rollyard deploy` and `rollyard up`: work pools and schedules."""

import re
import zoneinfo
from typing import Any, Literal, Self

from pydantic import JsonValue, PositiveFloat, field_validator, model_validator

from rollyard.core.config import Section
from rollyard.core.errors import InputError, suggest
from rollyard.core.secret_detection import holds_password, secret_settings
from rollyard.tasks.config.gate import GateConfig, check_model_name
from rollyard.tasks.config.placement import POOL_NAME, as_text

_CREDENTIAL = re.compile(
    r"SECRET|PASSW|TOKEN(?![A-Z])|(_|API)KEY(_ID)?$|AUTH_STRING", re.IGNORECASE
)
_ONLY_ITS_PLACE = re.compile(r"_(DIR|FILE|PATH|NAME)$", re.IGNORECASE)


class PoolConfig(Section):
    type: str | None = None
    """`process`, `kubernetes`, `mpi`, `ray`, `azureml`, or another installed worker type. Without
    it, the pool is left as it is, and must exist unless it is named `process` or `kubernetes`."""
    variables: dict[str, JsonValue] = {}
    """Defaults for the pool's jobs, such as `image` and `namespace`: any variable of its job
    template."""
    env: dict[str, str] = {}
    """Environment variables for the pool's jobs. Prefect shows them, so credentials are refused."""
    claim: str | None = None
    """A PersistentVolumeClaim that holds a directory store. Pods mount it at the store's path."""
    nfs: str | None = None
    """An NFS export that holds a directory store, as `server:/path`."""

    @field_validator("type")
    @classmethod
    def _in_any_case(cls, given: str) -> str:
        return given.lower()

    @field_validator("env", mode="before")
    @classmethod
    def _no_credentials(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            return given
        variables = {str(name): as_text(value) for name, value in given.items()}
        for name, value in variables.items():
            is_named_so = _CREDENTIAL.search(name) and not _ONLY_ITS_PLACE.search(name)
            if is_named_so or holds_password(str(value)):
                raise ValueError(
                    f"{name} looks like a credential. Give it to the worker, or a Secret"
                )
        return variables

    @field_validator("variables")
    @classmethod
    def _no_passwords(cls, given: dict[str, JsonValue]) -> dict[str, JsonValue]:
        for setting in secret_settings(given):
            # AzureML's `secrets` and Kubernetes' `image_pull_secrets` only name some.
            is_a_name = any("secret" in str(key).lower() for key in setting.path)
            if not is_a_name or holds_password(setting.text):
                raise ValueError(
                    f"{setting.path[0]} holds a password or token, which Prefect would show. Give "
                    "it to the worker, or a Secret"
                )
        return given

    @model_validator(mode="after")
    def _keys_agree(self) -> Self:
        if self.type is None and self.model_fields_set:
            raise self.refusal("type", "is required to change a pool, such as type: kubernetes.")
        if "env" in self.variables:
            raise self.refusal("variables.env", "belongs one level up, beside `variables`.")
        if self.nfs and (self.claim or not re.fullmatch(r".+:/.*", self.nfs)):
            raise self.refusal("nfs", "must be server:/path, and cannot stand beside `claim`.")
        return self


class ScheduleConfig(Section):
    config: tuple[str | dict[str, JsonValue], ...] | None = None
    cron: str | None = None
    timezone: str | None = None
    """An IANA name, such as `Europe/Oslo`. At first, UTC."""
    active: bool | None = None

    @field_validator("config", mode="before")
    @classmethod
    def _one_source(cls, given: Any) -> Any:
        return [given] if isinstance(given, str | dict) else given

    @field_validator("timezone")
    @classmethod
    def _known_zone(cls, given: str) -> str:
        zones = {zone.lower(): zone for zone in zoneinfo.available_timezones()}
        if given.lower() not in zones:
            raise ValueError(f"unknown zone {given}. {suggest(given, zones.values())[:80]}")
        return zones[given.lower()]


class NightlyConfig(ScheduleConfig):
    config: tuple[str | dict[str, JsonValue], ...] | None = None
    """The presets, files and overrides to train, as for `rollyard run`. At first, cartpole."""
    cron: str | None = None
    """The schedule, as a cron expression. At first, `0 2 * * *`."""
    active: bool | None = None
    """Whether the schedule is on. It is off until a `config` is given."""


class RetrainConfig(ScheduleConfig):
    config: tuple[str | dict[str, JsonValue], ...] | None = None
    """The config to train, as for `rollyard run`. It is given together with `model`."""
    cron: str | None = None
    """The schedule, as a cron expression. At first, `0 3 * * *`."""
    active: bool | None = None
    """Whether the schedule is on. It is off until a `model` is given."""
    model: str | None = None
    """The model to retrain. Each run starts from its production version, and may replace that."""
    seconds: PositiveFloat | None = None
    """Each run's budget of training time. At first, the config's `stop.seconds`, else an hour."""
    gate: GateConfig | None = None
    """The gate's keys. If any is given, those that are deployed are replaced whole."""

    @model_validator(mode="after")
    def _names_a_model_and_its_recipe(self) -> Self:
        if self.model is None and self.config:
            raise self.refusal("model", "is required beside retrain.config.")
        if self.model is not None:
            try:
                check_model_name(self.model)
            except InputError as error:
                raise self.refusal("model", str(error)) from None
            if not self.config:
                raise self.refusal("config", "is required beside retrain.model.")
        return self


class SiteConfig(Section):
    pools: dict[str, PoolConfig] = {}
    deployments: tuple[Literal["pipeline", "evaluate", "rollout", "nightly", "retrain"], ...] = (
        "pipeline",
    )
    """The deployments to make, besides each pool's own and a schedule that is given a key. Those
    that exist already are kept up to date. `up` makes all."""
    nightly: NightlyConfig = NightlyConfig()
    retrain: RetrainConfig = RetrainConfig()
    code: bool = True
    """Send the working directory to the store, for runs that start from the UI or a schedule."""

    @field_validator("deployments", mode="before")
    @classmethod
    def _one_name(cls, given: Any) -> Any:
        return [given] if isinstance(given, str) else given

    @field_validator("pools", mode="before")
    @classmethod
    def _pool_names(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            return given
        for name in map(str, given):
            if not re.fullmatch(POOL_NAME, name) or name.lower().startswith("prefect"):
                raise ValueError(
                    f"{name!r} cannot be a pool's name. Use letters, digits, '.', '_' and '-', "
                    "and do not start with `prefect`"
                )
        return {str(name): {} if pool is None else pool for name, pool in given.items()}
