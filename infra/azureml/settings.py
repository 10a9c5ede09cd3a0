"""An AzureML pool's variables, and which values reach a job openly or through Key Vault."""

import re
import shlex

from prefect.settings import get_current_settings
from prefect.workers.base import BaseJobConfiguration, BaseVariables
from pydantic import BaseModel, Field

from rollyard.core.errors import InputError
from rollyard.core.secret_detection import holds_password

_REQUIRED = ("subscription", "resource_group", "workspace", "compute", "image", "key_vault")
_RAY_TOKEN = "RAY_AUTH_TOKEN"
_ALWAYS_READ = (_RAY_TOKEN, "AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY")
_NEVER_SENT = (
    *_ALWAYS_READ,
    "AWS_SESSION_TOKEN",
    "PREFECT_API_KEY",
    "PREFECT_API_AUTH_STRING",
    "PREFECT_CLIENT_CUSTOM_HEADERS",
)
# The SDK takes anything else for a path on the worker, and uploads it.
_ASSET = re.compile(r"(azureml:)?(?!azureml:)[\w.-]+(:[\w.-]+|@latest)|azureml://[^?]+")


class _AzureMLSettings(BaseModel):
    subscription: str = Field(default="", description="The id of the workspace's subscription.")
    resource_group: str = Field(default="", description="The workspace's resource group.")
    workspace: str = Field(default="", description="The AzureML workspace.")
    compute: str = Field(default="", description="A compute cluster with a managed identity.")
    image: str = Field(
        default="", description="A container image, or an environment as azureml:NAME:VERSION."
    )
    nodes: int = Field(default=1, ge=1, description="Machines, which form a Ray cluster.")
    gpus: int = Field(default=0, description="For RLlib's learners. The compute must have them.")
    key_vault: str = Field(default="", description="Its URL: https://NAME.vault.azure.net")
    secrets: dict[str, str | None] = Field(
        default_factory=dict,
        description="More variables to read from the vault, each with its secret's name.",
    )
    identity: str = Field(
        default="", description="A managed identity's client id. By default, the compute's own."
    )
    inputs: dict[str, str] = Field(
        default_factory=dict,
        description="Data assets, as NAME:VERSION. Each is mounted at ~/inputs/KEY on every node.",
    )
    experiment: str = Field(default="rollyard", description="Groups the jobs in the studio.")
    shm_size: str = Field(default="8g", description="Shared memory, for Ray's object store.")
    join_seconds: float = Field(default=600, gt=0, description="How long nodes may take to join.")
    grace_seconds: float = Field(
        default=45, ge=0, description="How long a cancelled flow run has to save and stop."
    )


class AzureMLVariables(BaseVariables, _AzureMLSettings):
    pass


class AzureMLJobConfiguration(BaseJobConfiguration, _AzureMLSettings):
    @classmethod
    def _base_environment(cls) -> dict[str, str]:
        """Only the API's URL. Prefect's default holds all the worker's settings and passwords."""
        url = get_current_settings().api.url
        return {"PREFECT_API_URL": url} if url else {}

    @staticmethod
    def _base_flow_run_command() -> str:
        """Prefect's engine without its runner, which would kill the job before it has saved."""
        return "python -m prefect.engine"

    def require_sound(self) -> None:
        if missing := [key for key in _REQUIRED if not getattr(self, key)]:
            raise InputError(
                f"The pool lacks {', '.join(missing)}. Give each to `rollyard deploy`, as "
                f"pools.NAME.variables.{missing[0]}=..."
            )
        if not self.key_vault.startswith("https://"):
            raise InputError("key_vault: must be a URL, such as https://NAME.vault.azure.net.")
        if not re.fullmatch(r"[1-9]\d*[bkmg]", self.shm_size, re.IGNORECASE):
            raise InputError("shm_size: must be a whole number with b, k, m or g, such as 32g.")
        for key, asset in self.inputs.items():
            if not re.fullmatch(r"[A-Za-z_]\w*", key, re.ASCII) or not _ASSET.fullmatch(asset):
                raise InputError(
                    f"inputs.{key}: use letters, digits and '_' for the key, and name the asset "
                    "as NAME:VERSION, NAME@latest or azureml://..."
                )
        wanted = self.wanted_secrets()
        if _RAY_TOKEN not in wanted:
            raise InputError(f"secrets.{_RAY_TOKEN}: Ray needs a token. Name its secret.")
        for variable, secret in wanted.items():
            if not re.fullmatch(r"[A-Za-z0-9-]{1,127}", secret):
                raise InputError(
                    f"secrets.{variable}: must be the name of a secret in the vault, of letters, "
                    "digits and '-'."
                )
        for variable, value in self.open_variables().items():
            if variable in _NEVER_SENT or holds_password(value):
                raise InputError(
                    f"{variable} holds a credential, which anyone who sees the job could read. "
                    "Put it in the vault, and name it in the pool's `secrets`."
                )

    def wanted_secrets(self) -> dict[str, str]:
        """Each variable's name in the vault. A job needs of Prefect what its worker needs."""
        api = get_current_settings().api
        own = {"PREFECT_API_KEY": api.key, "PREFECT_API_AUTH_STRING": api.auth_string}
        usual = [*_ALWAYS_READ, *(variable for variable, value in own.items() if value)]
        named = {variable: variable.lower().replace("_", "-") for variable in usual} | self.secrets
        return {variable: secret for variable, secret in named.items() if secret}

    def open_variables(self) -> dict[str, str]:
        """The variables that are sent with the job, and not read from the vault."""
        wanted = self.wanted_secrets()
        return {k: value for k, value in self.env.items() if value is not None and k not in wanted}

    def node_command(self) -> str:
        """The command of each node. AzureML replaces `${{inputs.KEY}}` with the mount's path."""
        command = [
            *("python", "-m", "rollyard.infra.azureml.node"),
            f"--nodes={self.nodes}",
            f"--join-seconds={self.join_seconds:g}",
            f"--vault={self.key_vault}",
            f"--identity={self.identity}",
            *(f"--secret={variable}={name}" for variable, name in self.wanted_secrets().items()),
            *(f"--input={key}=${{{{inputs.{key}}}}}" for key in self.inputs),
            f"--run={self.command}",
        ]
        return shlex.join(command)
