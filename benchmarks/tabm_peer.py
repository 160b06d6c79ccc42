"""TabM with piecewise-linear embeddings and its package's defaults, early-stopped on 10% of the rows as NODE is.

It needs `pip install tabm`.
"""

import copy

import numpy as np
import pandas as pd
import rtdl_num_embeddings as embeddings
import tabm
import torch
from sklearn.impute import SimpleImputer
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OrdinalEncoder, QuantileTransformer
from torch.nn import functional

EARLY_STOPPING_EPOCHS, BATCH_SIZE = 16, 256


class TabM:
    def __init__(self, is_regression: bool) -> None:
        self.is_regression = is_regression

    def fit(self, rows: pd.DataFrame, target: pd.Series) -> "TabM":
        torch.manual_seed(0)
        self.numeric_columns = [name for name in rows.select_dtypes("number") if rows[name].nunique() > 2]
        self.categorical_columns = [name for name in rows if name not in self.numeric_columns]
        self.scaler = make_pipeline(SimpleImputer(), QuantileTransformer(output_distribution="normal"))
        self.scaler.fit(rows[self.numeric_columns])
        self.encoder = OrdinalEncoder(handle_unknown="use_encoded_value", unknown_value=-1)
        self.encoder.fit(rows[self.categorical_columns].astype(str).fillna(""))
        if self.is_regression:
            self.offset, self.scale = target.mean(), target.std()
            labels = torch.tensor(((target - self.offset) / self.scale).to_numpy(np.float32))
        else:
            self.classes_, indices = np.unique(target, return_inverse=True)
            labels = torch.tensor(indices)
        inputs = self._encode_inputs(rows)
        valid, train = torch.randperm(len(rows)).tensor_split([len(rows) // 10])
        bins = embeddings.compute_bins(inputs[0][train], n_bins=48)
        self.network = tabm.TabM.make(
            n_num_features=len(self.numeric_columns),
            cat_cardinalities=[len(levels) + 1 for levels in self.encoder.categories_],
            num_embeddings=embeddings.PiecewiseLinearEmbeddings(bins, d_embedding=16, activation=False, version="B"),
            d_out=1 if self.is_regression else len(self.classes_),
        )
        self._run_training_loop(inputs, labels, train, valid)
        return self

    def _run_training_loop(
        self, inputs: list[torch.Tensor], labels: torch.Tensor, train: torch.Tensor, valid: torch.Tensor
    ) -> None:
        optimizer = torch.optim.AdamW(self.network.parameters(), lr=2e-3, weight_decay=3e-4)
        losses, best = [], None
        while len(losses) - np.argmin(losses or [0]) <= EARLY_STOPPING_EPOCHS:
            self.network.train()
            for batch in train[torch.randperm(len(train))].split(BATCH_SIZE):
                outputs = self.network(*(tensor[batch] for tensor in inputs))  # (rows, members, outputs)
                expected = labels[batch, None].expand(outputs.shape[:2])
                optimizer.zero_grad()
                if self.is_regression:
                    functional.mse_loss(outputs[..., 0], expected).backward()
                else:
                    functional.cross_entropy(outputs.transpose(1, 2), expected).backward()
                torch.nn.utils.clip_grad_norm_(self.network.parameters(), 1.0)
                optimizer.step()
            mean, expected = self._predict_mean([tensor[valid] for tensor in inputs]), labels[valid]
            loss = (
                functional.mse_loss(mean[:, 0], expected)
                if self.is_regression
                else functional.nll_loss(mean.log(), expected)
            )
            losses.append(float(loss))
            best = copy.deepcopy(self.network) if losses[-1] == min(losses) else best
        self.network = best

    def predict_proba(self, rows: pd.DataFrame) -> np.ndarray:
        return self._predict_mean(self._encode_inputs(rows)).numpy()

    def predict(self, rows: pd.DataFrame) -> np.ndarray:
        return self.predict_proba(rows)[:, 0] * self.scale + self.offset

    def _encode_inputs(self, rows: pd.DataFrame) -> list[torch.Tensor]:
        numeric_columns = torch.tensor(self.scaler.transform(rows[self.numeric_columns]), dtype=torch.float32)
        return [
            numeric_columns,
            torch.tensor(self.encoder.transform(rows[self.categorical_columns].astype(str).fillna("")) + 1).long(),
        ]

    @torch.no_grad()
    def _predict_mean(self, inputs: list[torch.Tensor]) -> torch.Tensor:
        chunks = zip(*(tensor.split(1024) for tensor in inputs), strict=True)
        outputs = torch.cat([self.network.eval()(*chunk) for chunk in chunks])
        return (outputs if self.is_regression else outputs.softmax(2)).mean(1)
