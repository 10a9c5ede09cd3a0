"""The worker type `mpi`. Its flow runs are plain processes, which start the ranks themselves."""

from typing import Any

from prefect.workers.process import ProcessJobConfiguration, ProcessVariables, ProcessWorker
from pydantic import BaseModel, Field

from rollyard.infra.mpi.launcher import HOSTFILE, LAUNCHER


class _MPISettings(BaseModel):
    launcher: str | None = Field(
        default=None,
        description="The command that starts ranks, without -n. By default, mpiexec.",
        examples=["srun --mpi=pmi2 --partition=cpu"],
    )
    hostfile: str | None = Field(
        default=None, description="The absolute path of a file that lists the hosts for mpiexec."
    )


class MPIVariables(ProcessVariables, _MPISettings):
    pass


class MPIJobConfiguration(ProcessJobConfiguration, _MPISettings):
    def prepare_for_flow_run(self, *arguments: Any, **options: Any) -> None:
        super().prepare_for_flow_run(*arguments, **options)
        given = {LAUNCHER: self.launcher, HOSTFILE: self.hostfile}
        self.env |= {name: value for name, value in given.items() if value}


class MPIWorker(ProcessWorker):
    type = "mpi"
    job_configuration = MPIJobConfiguration
    job_configuration_variables = MPIVariables  # type: ignore[assignment]

    _description = "Run Rollyard's steps on MPI ranks, through mpiexec or a site's own launcher."
    _display_name = "MPI"
