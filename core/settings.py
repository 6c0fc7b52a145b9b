"""Settings of the API and the workers, from `TUNERY_*` variables."""

import os
import re
from pathlib import Path
from typing import Annotated, Any

from pydantic import BaseModel, Field, SecretStr, field_validator
from pydantic_settings import BaseSettings, NoDecode, SettingsConfigDict

from core.credentials import SERVICE_VARIABLES, TRACKER_VARIABLES
from core.protocol.tasks import Access
from core.spec.judge import JudgeEndpoint

# Matches a host name (which may start with `*.`) or an IP address, with an optional port.
WEBHOOK_HOST = re.compile(
    r"(?:(?P<name>(?:\*\.)?[a-z0-9_-]+(?:\.[a-z0-9_-]+)*)|\[(?P<ipv6>[0-9a-f:.]+)\])"
    r"(?::(?P<port>[0-9]{1,5}))?"
)


class Policy(BaseModel):
    """The settings that apply to the whole team. Workers use the API's values, not their own."""

    time_slice_seconds: float = Field(1800, gt=0)
    half_life_seconds: float = Field(6 * 3600, gt=0)
    jobs_per_gpu: int = Field(4, ge=1)
    max_failures: int = Field(3, ge=1)
    max_queued_jobs: int = Field(1000, ge=0)
    max_open_plans: int = Field(32, ge=1)
    max_plan_seconds: float = Field(3600, gt=0)
    max_job_plan_seconds: float = Field(12 * 3600, gt=0)
    max_running_devices: int | None = Field(None, ge=0)
    max_stored_bytes: int | None = Field(None, ge=0)
    checkpoint_expiry_days: float | None = Field(None, ge=0)


class Settings(BaseSettings, Policy):
    model_config = SettingsConfigDict(
        env_prefix="TUNERY_", env_ignore_empty=True, allow_inf_nan=False
    )

    home: Path = Field(default_factory=lambda: Path.home() / ".tunery")
    database_url: SecretStr | None = None
    broker_url: SecretStr | None = None
    admin_key: SecretStr | None = None
    encryption_key: SecretStr | None = None
    model_roots: Annotated[list[Path], NoDecode] = []
    data_roots: Annotated[list[Path], NoDecode] = []
    grader_roots: Annotated[list[Path], NoDecode] = []
    judge_endpoints: dict[str, JudgeEndpoint] = {}
    remote_code: Annotated[list[str], NoDecode] = []
    llama_cpp: Path | None = None
    api_processes: int = Field(1, ge=1, le=64)
    max_upload_bytes: int = Field(10 * 2**30, gt=0)
    lease_seconds: float = Field(30, ge=2)
    checkpoint_seconds: float = Field(600, gt=0)
    stall_seconds: float = Field(900, ge=1)
    heartbeat_file: Path | None = None
    plan_wait_seconds: float = Field(60, ge=0)
    chat_idle_seconds: float = Field(300, ge=0)
    chat_wait_seconds: float = Field(120, gt=0)
    chat_answer_seconds: float = Field(1800, gt=0)
    webhook_hosts: Annotated[list[str], NoDecode] = []

    @field_validator("home")
    @classmethod
    def _absolute(cls, folder: Path) -> Path:
        return folder.expanduser().resolve()

    @field_validator("encryption_key")
    @classmethod
    def _long_enough(cls, key: SecretStr | None) -> SecretStr | None:
        if key is not None and len(key.get_secret_value().strip()) < 32:
            raise ValueError("it needs 32 random characters or more: run `openssl rand -hex 32`")
        return key

    @field_validator("model_roots", "data_roots", "grader_roots", mode="before")
    @classmethod
    def _split_like_path(cls, given: Any) -> list[Path]:
        folders = given.split(os.pathsep) if isinstance(given, str) else given
        return [Path(folder).expanduser().resolve() for folder in folders if folder]

    @field_validator("remote_code", mode="before")
    @classmethod
    def _split_names(cls, given: Any) -> list[str]:
        names = re.split(f"[,{os.pathsep}]", given) if isinstance(given, str) else given
        return [name.strip() for name in names if name.strip()]

    @field_validator("judge_endpoints")
    @classmethod
    def _keys_reach_jobs(cls, endpoints: dict[str, JudgeEndpoint]) -> dict[str, JudgeEndpoint]:
        for name, endpoint in endpoints.items():
            if (endpoint.key_variable or "").startswith(SERVICE_VARIABLES + TRACKER_VARIABLES):
                raise ValueError(
                    f"jobs do not get the key_variable of '{name}'. Name it like JUDGE_API_KEY"
                )
        return endpoints

    @field_validator("webhook_hosts", mode="before")
    @classmethod
    def _split_hosts(cls, given: Any) -> list[str]:
        hosts = given.lower().replace(",", " ").split() if isinstance(given, str) else given
        for number, host in enumerate(hosts, 1):
            if not WEBHOOK_HOST.fullmatch(host):
                raise ValueError(
                    f"entry {number} is not a host. Write hooks.example.com, *.example.com or "
                    "10.0.0.5:9000, with no scheme and no path"
                )
        return hosts

    @property
    def database(self) -> str:
        if self.database_url is None:
            return f"sqlite:///{self.home / 'tunery.db'}"
        # Hosting services give out postgres:// URLs, a scheme that SQLAlchemy does not know.
        url = self.database_url.get_secret_value()
        return re.sub(r"^postgres(ql)?://", "postgresql+psycopg://", url)

    @property
    def broker(self) -> str:
        if self.broker_url is None:
            return f"sqla+sqlite:///{self.home / 'broker.db'}"
        return self.broker_url.get_secret_value()

    @property
    def llama_cpp_folder(self) -> Path:
        return (self.llama_cpp or self.home / "llama.cpp").expanduser().resolve()

    @property
    def access(self) -> Access:
        return Access(
            model_roots=self.model_roots,
            data_roots=self.data_roots,
            remote_code=self.remote_code,
            grader_roots=self.grader_roots,
            judge_endpoints=self.judge_endpoints,
            llama_cpp=self.llama_cpp_folder,
        )
