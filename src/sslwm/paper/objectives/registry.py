"""The objective class of each `--method`."""

from sslwm.paper.objectives.base import Objective
from sslwm.paper.objectives.bert import Bert
from sslwm.paper.objectives.bigan import BiGan
from sslwm.paper.objectives.byol import Byol
from sslwm.paper.objectives.clip import Clip
from sslwm.paper.objectives.moco import MoCo
from sslwm.paper.objectives.simclr import SimClr

OBJECTIVES: dict[str, type[Objective]] = {
    "simclr": SimClr,
    "moco": MoCo,
    "byol": Byol,
    "bigan": BiGan,
    "clip": Clip,
    "bert": Bert,
}
