"""Trains each of several seeds on its own split, and scores it."""

import math
from collections.abc import Callable, Sequence
from functools import cache, partial
from statistics import fmean
from typing import Any

import torch
from torch_geometric.data import Data

from jacobiconv_fast.backends.masks import generate_keys
from jacobiconv_fast.data import edges, preprocessing
from jacobiconv_fast.data.attributes import check_data, read_schema
from jacobiconv_fast.data.features import FeatureMatrix
from jacobiconv_fast.data.splits import Split, Splitter
from jacobiconv_fast.data.targets import read_targets
from jacobiconv_fast.graph import Graph
from jacobiconv_fast.graph.inputs import read_edges
from jacobiconv_fast.models import create_model, get_model_class, precomputed
from jacobiconv_fast.models.base import Sizes
from jacobiconv_fast.models.custom import CustomModel, get_custom_arguments
from jacobiconv_fast.models.stacked import DROPOUTS, StackedModel
from jacobiconv_fast.training.batches import BatchGroup, select_batch_defaults
from jacobiconv_fast.training.classifier import Classifier
from jacobiconv_fast.training.environment import Device, select_device
from jacobiconv_fast.training.group import FinishedSeed, SeedGroup
from jacobiconv_fast.training.metrics import check_logits
from jacobiconv_fast.training.objectives import create_objective
from jacobiconv_fast.training.results import Progress, Run
from jacobiconv_fast.training.settings import Preset, Settings, resolve_settings

_STREAM_OFFSET = 2**31  # Parameters and dropout use another random stream than the split.
_MAX_GROUP_ELEMENTS = 2**24  # in the widest signal of a group
_MAX_GROUP_SEEDS = 16
# A wide seed already fills the CPU kernel's cache lines, and a larger group overflows the cache: on
# 10,000 nodes, five seeds of a two-layer model took 1.3 to 2.7 times as long together as apart.
_MIN_WIDE_CHANNELS, _MAX_WIDE_CPU_ELEMENTS = 32, 2**19
# Epochs between two checks for stopped seeds. On a GPU, a check synchronizes.
_CPU_INTERVAL, _GPU_INTERVAL = 5, 50
_MIN_EPOCHS_TO_OPTIMIZE = 200  # the layout of the graph


class Experiment:
    """Data that is prepared once, for any number of runs with the same preprocessing.

    `settings` has a value for every field whose default depends on the data.
    """

    def __init__(self, data: Data, preset: Preset, device: Device, **overrides: Any) -> None:
        if isinstance(model := overrides.get("model"), torch.nn.Module):
            raise TypeError("model must be a function (in_channels, out_channels), not a module")
        self._factory = factory = model if callable(model) else None
        settings = resolve_settings(preset, **overrides | {"model": "custom" if factory else model})
        if settings.batch_size is not None:
            precomputed.check_batch_support(settings.model)
        elif settings.components is not None:
            raise ValueError("components applies only to mini-batch training; set batch_size")
        check_data(data, uses_split=True)
        self._schema = read_schema(data)
        self._has_embedding = factory is None and get_model_class(settings.model).has_embedding
        num_nodes, self.device = edges.count_nodes(data), select_device(device)
        is_explicit = overrides.get("split") is not None
        self.targets = targets = read_targets(data, num_nodes, settings.task)
        self.splitter = splitter = Splitter(data, targets, settings.split, is_explicit)
        self.objective = create_objective(targets, settings.metric)
        self.metric = self.objective.metric
        is_regression = targets.task == "regression"
        is_vector = bool(targets.classes) or (is_regression and data.y.dim() == 1)
        self._target_shape = () if is_vector else (self.objective.out_channels,)
        self._predicts_float64 = is_regression and data.y.dtype in preprocessing.WIDE_DTYPES
        if self._has_embedding:
            x, normalize, scale = torch.zeros(num_nodes, 1, dtype=torch.float32), False, False
            settings = settings.fill_dropout()
        else:
            x = preprocessing.read_features(data)
            requested = settings.normalize_features, settings.scale_features
            normalize, scale = preprocessing.select_normalization(x, *requested)
            uses_dropout = factory is None and settings.batch_size is None
            rates = preprocessing.select_dropout(x) if uses_dropout else (0.0, 0.0)
            settings = settings.fill_dropout(rates)
        split = None if splitter.split_name == "masks" else splitter.split_name
        update: dict[str, Any] = {
            "normalize_features": normalize,
            "scale_features": scale,
            "task": targets.task,
        }
        if settings.batch_size is not None:
            update |= select_batch_defaults(settings, len(splitter.get_split(0).train))
            if settings.components is None:
                row_count = int(targets.is_labelled.sum())
                update["components"] = precomputed.select_components(x, settings.K, row_count)
        self.settings = settings.model_copy(update=update | {"split": split, "metric": self.metric})
        nodes = splitter.get_split(0).train if scale else None
        self.features = FeatureMatrix(x, self.device, normalize, nodes, settings.input_dropout)
        self.sizes = Sizes(num_nodes, x.shape[1], self.objective.out_channels)
        adjacency = edges.get_adjacency(data)
        self.edges = edges.preprocess_edges(*adjacency, num_nodes, settings.symmetrize, self.device)
        self._x, self._is_weighted = x, edges.has_weights(*adjacency)
        self._graph_hash = edges.hash_graph(*self.edges, num_nodes) if self._has_embedding else None
        edge_list = read_edges(*self.edges)
        optimize = settings.epochs >= _MIN_EPOCHS_TO_OPTIMIZE and settings.batch_size is None
        self._terms: dict[tuple[Any, ...], precomputed.Terms] = {}  # only the latest
        self._get_graph = cache(partial(Graph.from_edges, edge_list, num_nodes, optimize=optimize))
        self.check_interval = _CPU_INTERVAL if self.device.type == "cpu" else _GPU_INTERVAL

    def describe_preprocessing(self) -> str:
        if self._has_embedding:
            return "features not used"
        nodes = "the training nodes" if self.settings.batch_size is None else "all nodes"
        if self.settings.normalize_features:
            text = "each row divided by its absolute sum"
        elif not self.settings.scale_features:
            text = "features as given"
        elif self.features.is_bag_of_words:
            text = f"features scaled as a bag of words on {nodes}"
        else:
            text = f"each column standardized on {nodes}"
        if (count := self.settings.components) is not None and count < self.sizes.in_channels:
            text += f", then projected to {count} components"
        return text

    def partition_seeds(self, settings: Settings, seeds: Sequence[int]) -> list[Sequence[int]]:
        """The seeds in as few groups as memory allows, of about equal size."""
        group_size = 1
        if self._factory is None and settings.batch_size is None:
            tensors = create_model(settings, self.sizes).view_saved_tensors().values()
            width = max(tensor.shape[1] for tensor in tensors)
            elements = max(self.sizes[:2]) * width
            group_size = max(min(_MAX_GROUP_ELEMENTS // elements, _MAX_GROUP_SEEDS), 1)
            if self.device.type == "cpu" and width >= _MIN_WIDE_CHANNELS:
                limit = _MAX_WIDE_CPU_ELEMENTS // (self.sizes.num_nodes * width)
                group_size = max(min(group_size, limit), 1)
        group_count = math.ceil(len(seeds) / group_size)
        return [seeds[i::group_count] for i in range(group_count)]

    def create_group(self, settings: Settings, seeds: Sequence[int]) -> SeedGroup:
        """An untrained group of `seeds`."""
        splits = {seed: self.splitter.get_split(seed) for seed in seeds}
        for split in splits.values():
            self.objective.check_validation_nodes(split.val)
        generators = [torch.Generator().manual_seed(seed + _STREAM_OFFSET) for seed in seeds]
        keys = torch.stack([generate_keys(len(DROPOUTS), generator=g) for g in generators], 1)
        arguments = settings, self.objective, splits, keys.to(self.device)
        if settings.batch_size is not None:
            terms, sizes = self._get_terms(settings), self.sizes
            terms_model = precomputed.TermsModel(settings, sizes, generators[0], terms, self.device)
            return BatchGroup(terms_model, *arguments)
        scalings = [self._fit_scaling(split) for split in splits.values()]
        model: StackedModel | CustomModel
        if self._factory is None:
            template = create_model(settings, self.sizes)
            graph = self._get_graph(template.convention)
            model = StackedModel(template, generators, self.features, scalings, graph)
        else:
            x = preprocessing.transform_features(self._x, settings.normalize_features, scalings[0])
            inputs = get_custom_arguments(x.to(self.device), self.edges, self._is_weighted)
            model = CustomModel(self._factory, self.sizes, seeds[0] + _STREAM_OFFSET, inputs)
        return SeedGroup(model, *arguments)

    def _fit_scaling(self, split: Split | None) -> preprocessing.Scaling | None:
        """Seeds that train in batches share their terms, and so one scaling, from all nodes."""
        if split is None or self.settings.batch_size is not None:
            return self.features.fit_scaling(torch.arange(self.sizes.num_nodes))
        return self.features.fit_scaling(split.train)

    def _get_terms(self, settings: Settings) -> precomputed.Terms:
        key = settings.model, settings.K, settings.a, settings.b
        if key not in self._terms:
            self._terms.clear()
            scaling = self._fit_scaling(None)
            x = preprocessing.transform_features(self._x, settings.normalize_features, scaling)
            graph = self._get_graph(get_model_class(settings.model).convention)
            self._terms[key] = precomputed.compute_terms(
                settings, x, graph, self.targets.is_labelled, settings.components
            )
        return self._terms[key]

    def train(
        self,
        settings: Settings,
        seeds: Sequence[int],
        on_progress: Callable[[Progress], None] | None = None,
    ) -> list[Run]:
        """Train and score `seeds`. Only the `val_*` fields of a run may be used for selection."""
        runs: dict[int, Run] = {}
        for members in self.partition_seeds(settings, seeds):
            group = self.create_group(settings, members)
            while group.seeds:
                group.train(min(self.check_interval, settings.epochs - group.epoch))
                for finished in group.pop_finished():
                    runs[finished.seed] = self._score_seed(settings, finished, group)
                if on_progress is not None:
                    pairs = [(run.val_score, run.val_accuracy) for run in runs.values()]
                    score, accuracy = map(fmean, zip(*pairs, *group.get_val_scores(), strict=True))
                    done = len(runs) * settings.epochs + len(group.seeds) * group.epoch
                    on_progress(Progress(done, len(seeds) * settings.epochs, accuracy, score))
        return [runs[seed] for seed in seeds]

    def _score_seed(self, settings: Settings, finished: FinishedSeed, group: SeedGroup) -> Run:
        objective, split = self.objective, group.splits[finished.seed]
        compute_score, logits, model = objective.compute_score, finished.logits, group.model
        check_logits(logits)
        calibration = objective.fit_calibration(logits, split.val)
        calibrated = logits if calibration is None else calibration.transform_logits(logits)
        if (target_scaling := objective.fit_target_scaling(split.train)) is not None:
            calibration, logits = target_scaling, target_scaling.transform_logits(logits)
        classifier = Classifier(
            num_nodes=self.sizes.num_nodes,
            num_features=self.sizes.in_channels,
            classes=self.targets.classes,
            target_shape=self._target_shape,
            predicts_float64=self._predicts_float64,
            settings=settings,
            calibration=calibration,
            is_weighted=self._is_weighted,
            graph_hash=self._graph_hash,
            data_schema=self._schema,
            parameters=finished.parameters,
            scaling=self._fit_scaling(split),
            custom_module=model.module.cpu() if isinstance(model, CustomModel) else None,
        )
        constant = objective.fit_constant(split.train)
        return Run(
            finished.seed,
            finished.epochs,
            compute_score("accuracy", calibrated, split.val),
            compute_score("accuracy", calibrated, split.test),
            classifier,
            compute_score(self.metric, logits, split.val),
            compute_score(self.metric, logits, split.test),
            compute_score(self.metric, constant.expand_as(logits), split.test),
            self.splitter.list_missing_classes(split.test),
        )
