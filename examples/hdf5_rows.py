"""Run a model on the rows of an HDF5 file's dataset, in batches. It needs h5py.

shardrun --model examples/hdf5_rows.py:Peaks --cut examples/hdf5_rows.py:rows --split 1000 spectra.h5 peaks/
shardrun collect --flat peaks/ peaks.csv
"""

from functools import partial

import h5py
import numpy as np

import shardrun


def rows(item):
    spectra = h5py.File(item.path)["spectra"]
    for index in range(len(spectra)):
        yield {}, partial(spectra.__getitem__, index)  # a row is read only when it is needed


class Peaks(shardrun.Handler):
    def load(self, item):
        return item.content

    def predict(self, batch):
        return [{"peak": peak} for peak in np.stack(batch).argmax(1)]
