import numpy as np
import pytest
from systems import stations

from xguard.grid.gridded import Gridded
from xguard.observations.ingest import ingest
from xguard.observations.preprocessing import ObservationSettings, preprocess
from xguard.observations.table import SCHEMA
from xguard.observations.window import AssimilationWindow
from xguard.transform import StateTransform


def test_only_declared_columns_enter_the_table(record):
    table = ingest(Gridded(record), stations(record.isel(time=slice(3))))
    assert len(table.assign(bias=0.5)) == 36
    for columns in ({"guess": 1.0}, {"used": 0.5}):
        with pytest.raises(TypeError, match="schema"):
            table.assign(**columns)


def test_preprocessing_fills_the_schema_and_keeps_the_operator_in_step(truth, record, model):
    obs = stations(truth.sel(time=slice("2002-11", "2003-01-03")))
    obs.tas[0, -1] = 500
    gridded = Gridded(record, model.signature)
    window = AssimilationWindow(np.arange(730, 733), gridded.steps, 1)
    transform = StateTransform(gridded, model, None)
    table = preprocess(ingest(gridded, obs), transform, window, ObservationSettings()).table
    assert set(SCHEMA) - set(table.rows) == {"truth", "truth_error"}
    assert table.operator.shape[0] == len(table) == table.flags.used == 35
