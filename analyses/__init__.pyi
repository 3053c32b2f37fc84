# The registry of analyses: a line here makes one public, and gives it a subcommand and a page in the reference.
from .questions.ablate import ablate as ablate
from .questions.attention_sinks import attention_sinks as attention_sinks
from .questions.benchmarks import benchmarks as benchmarks
from .questions.confidence import confidence as confidence
from .questions.custom import custom as custom
from .questions.direct_effect import direct_effect as direct_effect
from .questions.entropy_neurons import entropy_neurons as entropy_neurons
from .questions.ff_maps import ff_maps as ff_maps
from .questions.first_token_norms import first_token_norms as first_token_norms
from .questions.layer_finetuning import layer_finetuning as layer_finetuning
from .questions.layer_order import layer_order as layer_order
from .questions.layer_similarity import layer_similarity as layer_similarity
from .questions.norm_curves import norm_curves as norm_curves
from .questions.norm_placement import norm_placement as norm_placement
from .questions.norm_training import norm_training as norm_training
from .questions.patching import patching as patching
from .questions.score import score as score
