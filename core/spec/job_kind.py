"""What every value of a spec's `algorithm` declares about its job.

The rest of Tunery reads these declarations, and never asks for an algorithm's class or name. They
are on the spec classes because the API needs them too, and the API does not import torch.
"""

from typing import TYPE_CHECKING, Any, ClassVar, Literal, get_origin

from core.spec.base import SpecSection

if TYPE_CHECKING:
    from core.spec.algorithms import Predict
    from core.spec.job import JobSpec
    from core.spec.objective import Objective


class JobKind(SpecSection):
    """The base class of the training algorithms, and of the jobs that train nothing.

    A class variable without a value is a required declaration. A class that has a `name` of its
    own cannot be defined until it gives each of them a value.
    """

    name: str

    trains: ClassVar[bool]
    """Whether the job takes optimizer steps."""
    makes_model: ClassVar[bool]
    """Whether the job exports a model, which later jobs and chat can name."""
    compares_models: ClassVar[bool]
    """Whether the job measures two models on held-out rows, and its report gives a verdict."""
    main_data: ClassVar[Literal["train", "eval"] | None]
    """The field of `data` that holds the job's rows. None if it reads no data."""
    answers_rows: ClassVar[bool] = False
    """Whether the job writes a completion for every row. Its steps are then its rows."""
    inherits_data: ClassVar[bool] = False
    """The default of `data.inherit`."""
    title: ClassVar[str | None] = None
    """What the dashboard calls it. None is the name in capitals."""

    @classmethod
    def __pydantic_init_subclass__(cls, **kwargs: Any) -> None:
        super().__pydantic_init_subclass__(**kwargs)
        has_own_name = get_origin(cls.model_fields["name"].annotation) is Literal
        missing = sorted(name for name in cls.__class_vars__ if not hasattr(cls, name))
        if has_own_name and missing:
            raise TypeError(f"{cls.__name__} must declare {', '.join(missing)}.")

    @property
    def measured_as(self) -> "Objective | None":
        """The training algorithm that decides how the job's rows are read and measured."""
        return None

    @property
    def prediction(self) -> "Predict | None":
        """The sampling settings of a job that answers rows."""
        return None

    @property
    def named_baseline(self) -> str | None:
        """The model that the job compares `model` with, if the spec names one."""
        return None

    def check_job(self, job: "JobSpec") -> None:
        """Raises `invalid` if the rest of the spec does not suit this kind of job."""
