// Package config defines, loads and checks a run's settings.
//
// The structs are the only schema. Validation, --help, `rollmill params`, the
// JSON Schema and docs/configuration.md all read these tags:
//
//	toml     the key
//	doc      what it does, in a sentence or two
//	default  its value when absent; a list is separated by commas
//	derived  how a default that depends on other keys is found (see derive)
//	enum     the words that it may hold
//	min, gt, max, lt   bounds on a number
//	same     the key, described elsewhere, whose shape it has
//	for      the kinds, of the nearest table with a `kind`, that read it
package config

// Config is a run's settings, with every default filled in.
type Config struct {
	Recipe       string        `toml:"recipe" default:"rl" enum:"rl,sft" doc:"Reinforcement learning, or supervised fine-tuning."`
	Model        Model         `toml:"model" doc:"The model to train, and how conversations are rendered for it."`
	Backend      Backend       `toml:"backend" doc:"What holds the model."`
	Compute      Compute       `toml:"compute" doc:"Capacity on the loops backend."`
	Runtime      Runtime       `toml:"runtime" doc:"The tasks, and what plays them."`
	Graders      []Grader      `toml:"graders" doc:"What scores an episode. The reward is the weighted sum of all graders' scores and the runtime's own rewards."`
	Environments []Environment `toml:"environments" doc:"Several environments in one run. Each inherits [runtime] and [[graders]]."`
	Sampling     Sampling      `toml:"sampling" doc:"How the policy samples."`
	Training     Training      `toml:"training" doc:"Batches, staleness, the loss and the optimizer."`
	Rollout      Rollout       `toml:"rollout" doc:"Concurrency, deadlines and retries of episodes."`
	Eval         Eval          `toml:"eval" doc:"Held-out sets."`
	Sandbox      Sandbox       `toml:"sandbox" doc:"Where agents' sandboxes run, and their limits."`
	Output       Output        `toml:"output" doc:"The run directory, checkpoints and metric mirrors."`
	Broker       Broker        `toml:"broker" doc:"The log's durability and failure detection."`
	Bundle       Bundle        `toml:"bundle" doc:"What travels to workers with the config."`

	// File is the path that the config was read from, and Dir its absolute
	// folder. Both are empty after Parse.
	File, Dir string
	// Notes are warnings about the config, each with its file and line.
	Notes []string

	origins origins
}

// Model is [model].
type Model struct {
	BaseModel          string         `toml:"base_model" doc:"A Hugging Face model id or a folder; \"sim\" on the sim backend. Required."`
	Revision           string         `toml:"revision" doc:"The model's branch, tag or commit on the Hub."`
	LoraRank           int            `toml:"lora_rank" default:"16" min:"1" max:"1024" doc:"Rank of the LoRA adapter."`
	LoraAlpha          float64        `toml:"lora_alpha" derived:"2 × lora_rank" gt:"0" doc:"The adapter's output is scaled by lora_alpha / lora_rank."`
	TargetModules      []string       `toml:"target_modules" doc:"Modules that get an adapter. Empty means every linear layer of the language model but its head."`
	MaxSeqLen          int            `toml:"max_seq_len" min:"0" doc:"Longest sequence, in tokens. 0 means the model's own limit."`
	ChatTemplate       string         `toml:"chat_template" doc:"A Jinja chat template, the path of a .jinja file, or \"hermes\" (ChatML with tool calls), to use instead of the model's."`
	ChatTemplateKwargs map[string]any `toml:"renderer_chat_template_kwargs" doc:"Variables for the chat template, such as enable_thinking = false."`
	ProcessorKwargs    map[string]any `toml:"processor_kwargs" doc:"Arguments for a vision model's image processor, such as do_image_splitting = false."`
	History            string         `toml:"history" default:"template" enum:"template,append" doc:"Where the template rewrites earlier turns: follow it and fork the sequence, or keep appending."`
	TrustRemoteCode    bool           `toml:"trust_remote_code" doc:"Run code that comes with the model's repository."`
	MaxImagePixels     int            `toml:"max_image_pixels" default:"16777216" min:"1" doc:"Largest picture accepted, as width × height."`
}

// Backend is [backend].
type Backend struct {
	Kind                  string   `toml:"kind" default:"local" enum:"local,http,tinker,loops,sim" doc:"Our model server on this machine, a server at url, a hosted trainer, or the simulation."`
	URL                   string   `toml:"url" doc:"Address of the model server. Needed for http, and for runs on a cluster. Its secret is read from ROLLMILL_MODEL_TOKEN."`
	CheckpointDir         string   `toml:"checkpoint_dir" doc:"Where adapters and checkpoints go; on a cluster, a volume that trainer, samplers and monitor share. Empty means checkpoints/ in the run directory."`
	SDKVersion            string   `toml:"sdk_version" for:"tinker,loops" doc:"Version of the vendor's SDK to install, for a server that needs another than the one Rollmill pins."`
	Devices               []string `toml:"devices" for:"local" doc:"Devices that train, such as [0, 1], [\"cpu\"] or [\"mps\"]. Empty picks the best one."`
	Dtype                 string   `toml:"dtype" default:"auto" enum:"auto,float32,bfloat16" for:"local" doc:"Precision of the base weights; auto is bfloat16 on CUDA and float32 elsewhere."`
	Strategy              string   `toml:"strategy" default:"ddp" enum:"ddp,fsdp" for:"local" doc:"How several devices share a step."`
	GradientCheckpointing bool     `toml:"gradient_checkpointing" for:"local" doc:"Recompute activations in the backward pass, to save memory."`
	MicroBatchTokens      int      `toml:"micro_batch_tokens" default:"2048" min:"1" for:"local" doc:"Most tokens in one forward and backward pass. A shared prompt counts once, and a longer sequence goes alone."`
	MaxSampleBatch        int      `toml:"max_sample_batch" default:"64" min:"1" for:"local" doc:"Most sequences that the model server samples at once."`
	MaxMismatch           float64  `toml:"max_mismatch" min:"0" doc:"Largest mean difference between sampler and trainer log-probabilities. 0 picks a limit for the dtype."`
	StartTimeout          Seconds  `toml:"start_timeout_seconds" default:"1800" gt:"0" doc:"Time for the backend to become ready, downloads included."`
	StepTimeout           Seconds  `toml:"step_timeout_seconds" default:"3600" gt:"0" doc:"Time for one optimizer step or checkpoint."`
	Sampler               Sampler  `toml:"sampler" for:"local,http" doc:"Sample from vLLM or SGLang instead of the model server."`
	Sim                   Sim      `toml:"sim" for:"sim" doc:"The simulated backend."`
}

// Sampler is [backend.sampler].
type Sampler struct {
	Kind      string   `toml:"kind" enum:",vllm,sglang" doc:"The sampler's API. Empty means that the model server samples."`
	URLs      []string `toml:"urls" doc:"Addresses of running replicas."`
	Devices   []string `toml:"devices" doc:"Devices on which the run starts vLLM itself, a replica on each."`
	Command   []string `toml:"command" default:"vllm" doc:"The program that starts a replica on devices."`
	Args      []string `toml:"args" doc:"More flags for the replicas that the run starts."`
	APIKeyEnv string   `toml:"api_key_env" doc:"Environment variable that holds the replicas' API key."`
}

// Sim is [backend.sim].
type Sim struct {
	Replies          []string `toml:"replies" default:"0,1,2,3,4,5,6,7,8,9" doc:"The replies among which the simulated policy chooses."`
	Script           []string `toml:"script" doc:"Fixed replies instead: the nth assistant turn of a conversation says the nth, and later turns repeat the last."`
	SampleSeconds    Seconds  `toml:"sample_seconds" min:"0" doc:"Median time of one sampling call."`
	SampleSigma      float64  `toml:"sample_sigma" min:"0" doc:"Spread of that time: the sigma of a lognormal."`
	StepSeconds      Seconds  `toml:"step_seconds" min:"0" doc:"Time of one optimizer step."`
	CompletionTokens int      `toml:"completion_tokens" min:"0" doc:"Median length of a reply, in tokens. 0 means as short as its text."`
	Slots            int      `toml:"slots" min:"0" doc:"Sampling calls served at once. 0 means no limit."`
}

// Compute is [compute].
type Compute struct {
	Scope           string `toml:"scope" default:"serverless" enum:"serverless,dedicated" doc:"Shared capacity, or a deployment of your own that bills while it is up. BASETEN_LOOPS_SCOPE sets it when the config does not."`
	TrainerReplicas int    `toml:"trainer_replicas" min:"0" doc:"Trainer replicas; dedicated only. 0 leaves it to the service."`
	SamplerReplicas int    `toml:"sampler_replicas" min:"0" doc:"Sampler replicas; dedicated only. 0 leaves it to the service."`
	Spot            bool   `toml:"spot" doc:"Use interruptible capacity; dedicated only."`
	Reuse           string `toml:"reuse" doc:"Id of an earlier Loops run whose deployment this one takes over; dedicated only."`
	KeepRun         bool   `toml:"keep_run" default:"true" doc:"Leave the Loops run up, where it may bill, when training ends."`
}

// Sampling is [sampling], or an eval set's own.
type Sampling struct {
	MaxGenerationTokens int     `toml:"max_generation_tokens" default:"1024" min:"1" doc:"Most tokens in one reply."`
	MaxTrajectoryTokens int     `toml:"max_trajectory_tokens" min:"0" doc:"The budget of an episode: its sampled tokens plus what each call adds to a prompt. 0 means no limit but model.max_seq_len on each conversation."`
	Temperature         float64 `toml:"temperature" default:"1" min:"0" max:"100" doc:"Sampling temperature. The trainer applies the same one. Only an eval set may use 0."`
	TopP                float64 `toml:"top_p" default:"1" gt:"0" max:"1" doc:"Nucleus sampling. Refused for training without allow_renormalized."`
	TopK                int     `toml:"top_k" min:"0" doc:"Sample among this many likeliest tokens; 0 means all. Refused for training without allow_renormalized."`
	AllowRenormalized   bool    `toml:"allow_renormalized" doc:"Train with top_p or top_k, although they renormalise only the sampler's probabilities and so bias the ratios."`
	OnTruncation        Outcome `toml:"on_truncation" default:"grade" enum:"grade,discard" doc:"What becomes of an episode cut at a token limit. A number is its reward."`
}

// Training is [training].
type Training struct {
	Mode                         string  `toml:"mode" default:"async" enum:"async,sync" doc:"Sample while training, or in turns. In sync mode both staleness limits are 0."`
	GroupSize                    int     `toml:"group_size" default:"8" min:"1" max:"4096" doc:"Episodes of one task that are compared with one another."`
	GroupsPerStep                int     `toml:"groups_per_step" default:"8" min:"1" max:"65536" doc:"Groups in one optimizer step."`
	BatchSize                    int     `toml:"batch_size" default:"32" min:"1" doc:"Rows in one optimizer step of the sft recipe."`
	OnRefusedRow                 string  `toml:"on_refused_row" default:"error" enum:"error,skip" doc:"What an sft row that cannot train, such as one that is too long, does: stop the run before its first step, or stay out and be counted."`
	MaxSteps                     int     `toml:"max_steps" derived:"100; 0 with num_epochs or for sft" min:"0" doc:"Optimizer steps to take. 0 means no limit but num_epochs."`
	NumEpochs                    int     `toml:"num_epochs" derived:"0; 1 when max_steps is 0" min:"0" doc:"Passes over the tasks. 0 means no limit but max_steps."`
	Seed                         int64   `toml:"seed" doc:"Seeds the order of the tasks, sampling and the adapter's first weights."`
	InitFrom                     string  `toml:"init_from" doc:"Start from an adapter: a checkpoint's folder, another run's directory (RUN or RUN@STEP), or an id on the Hub."`
	MaxStepsOffPolicy            int     `toml:"max_steps_off_policy" default:"8" min:"0" max:"1024" doc:"The staleness limit: no token trains more than this many steps after the version that sampled it."`
	MaxPolicyDeltaInTrajectory   int     `toml:"max_policy_delta_in_trajectory" min:"0" doc:"Versions by which an episode's policy may advance between its turns."`
	AdmissionStepsAhead          float64 `toml:"admission_steps_ahead" min:"0" doc:"Keep this many batches of groups open. 0 adapts the depth to the run."`
	Oversample                   bool    `toml:"oversample" doc:"In sync mode, sample extra groups to make up for those with equal rewards."`
	Patience                     float64 `toml:"patience" default:"3" gt:"0" doc:"Cut an episode that holds up the trainer after this multiple of the 95th percentile of durations. Lower is faster, wastes more and favours short episodes."`
	Advantage                    string  `toml:"advantage" default:"grpo" enum:"grpo,grpo_std,rloo" doc:"Reward minus the group's mean; that over the group's standard deviation; or reward minus the mean of the other members."`
	MaxGroupLosses               int     `toml:"max_group_losses" derived:"group_size − 2" min:"0" doc:"Members that a group may lose and still train."`
	MaxConsecutiveUnusableGroups int     `toml:"max_consecutive_unusable_groups" derived:"the larger of 64 and 8 × groups_per_step" min:"1" doc:"End the run after this many groups in a row that cannot train."`
	LossFn                       string  `toml:"loss_fn" derived:"cispo; cross_entropy for sft" doc:"cispo, ppo, importance_sampling, dro, dppo, cross_entropy, or your own Python function as \"module:function\"."`

	LossFnConfig    map[string]float64 `toml:"loss_fn_config" doc:"The loss's own settings, such as clip_low_threshold and clip_high_threshold."`
	LossAggregation string             `toml:"loss_aggregation" default:"mean" enum:"mean,sum,fixed" doc:"Divide the summed loss by the batch's trained tokens, by nothing, or by loss_token_budget."`
	LossTokenBudget int                `toml:"loss_token_budget" derived:"episodes in a step × max_generation_tokens" min:"1" doc:"The divisor of the fixed aggregation."`
	KLLossCoef      float64            `toml:"kl_loss_coef" min:"0" doc:"Weight of the KL penalty against the run's starting policy."`
	LearningRate    float64            `toml:"learning_rate" default:"2e-5" min:"0" doc:"Adam's peak learning rate."`
	LRSchedule      string             `toml:"lr_schedule" default:"constant" enum:"constant,linear,cosine" doc:"How the learning rate falls after the warm-up."`
	WarmupSteps     int                `toml:"warmup_steps" min:"0" doc:"Steps over which the learning rate rises to its peak."`
	MinLRRatio      float64            `toml:"min_lr_ratio" min:"0" max:"1" doc:"Share of the peak at which a schedule ends."`
	AdamBeta1       float64            `toml:"adam_beta1" default:"0.9" min:"0" lt:"1" doc:"Adam's decay of the gradient's mean."`
	AdamBeta2       float64            `toml:"adam_beta2" default:"0.95" min:"0" lt:"1" doc:"Adam's decay of the gradient's square."`
	AdamEps         float64            `toml:"adam_eps" default:"1e-8" gt:"0" doc:"Adam's epsilon."`
	WeightDecay     float64            `toml:"weight_decay" min:"0" doc:"Decoupled weight decay."`
	GradClipNorm    float64            `toml:"grad_clip_norm" default:"1" min:"0" doc:"Clip the gradient to this norm. 0 does not clip."`
}

// Rollout is [rollout].
type Rollout struct {
	MaxConcurrentRollouts  int             `toml:"max_concurrent_rollouts" default:"256" min:"1" doc:"Episodes outstanding at once, across the fleet."`
	MaxConcurrentVerifiers int             `toml:"max_concurrent_verifiers" default:"64" min:"1" doc:"Episodes that a grader worker scores at once."`
	Pool                   string          `toml:"pool" default:"default" doc:"The pool of rollout workers that plays this run."`
	RolloutTimeout         Seconds         `toml:"rollout_timeout_seconds" derived:"2 × agent_timeout_seconds + setup_timeout_seconds" gt:"0" doc:"Time for one try at an attempt, from its start to its record."`
	SetupTimeout           Seconds         `toml:"setup_timeout_seconds" default:"600" gt:"0" doc:"Time for an episode's set-up, its sandbox included."`
	QueueTimeout           Seconds         `toml:"queue_timeout_seconds" default:"600" gt:"0" doc:"Stop the run, resumably, when a queue has had no taker for this long."`
	MaxRolloutRetries      int             `toml:"max_rollout_retries" default:"2" min:"0" doc:"Times that an attempt is played again after a failure of ours."`
	MaxConsecutiveFailures int             `toml:"max_consecutive_rollout_failures" default:"64" min:"1" doc:"Fail the run after this many failures in a row of one stage."`
	PrestartAllowance      int             `toml:"prestart_allowance" min:"0" doc:"Episodes on each worker that may set up ahead of a free sampling slot."`
	Grading                Grading         `toml:"grading" doc:"Defaults for graders."`
	Roles                  map[string]Role `toml:"roles" doc:"Named roles of a multi-agent episode. A role that is not listed trains."`
}

// Grading is [rollout.grading].
type Grading struct {
	Timeout Seconds `toml:"timeout_seconds" default:"60" gt:"0" doc:"Time for one grader, or an episode's own grade method, to score one episode."`
}

// Role is one of [rollout.roles].
type Role struct {
	Trainable bool `toml:"trainable" default:"true" doc:"Whether this role's tokens train."`
}

// Output is [output].
type Output struct {
	OutputDir              string `toml:"output_dir" default:"runs" doc:"Where run directories go, relative to the working directory."`
	RunName                string `toml:"run_name" derived:"the name of the config's folder" doc:"The start of the run directory's name."`
	TrainerCheckpointEvery int    `toml:"trainer_checkpoint_every" default:"20" min:"0" doc:"Keep the adapter and optimizer state every this many steps. 0 keeps only the last."`
	SamplerCheckpointEvery int    `toml:"sampler_checkpoint_every" min:"0" doc:"A second interval at which a whole checkpoint is kept, for configs from the Loops cookbook. 0 adds none."`
	CheckpointTTL          int    `toml:"checkpoint_ttl_seconds" min:"0" doc:"How long a hosted backend keeps checkpoints. 0 means for ever."`
	Console                string `toml:"console" default:"auto" enum:"auto,live,plain,off" doc:"The terminal view; auto is live on a terminal and plain lines elsewhere."`
	Trace                  string `toml:"trace" default:"transcripts" enum:"off,transcripts,full" doc:"What episodes/ keeps: no transcripts, transcripts, or token ids too."`
	Dashboard              string `toml:"dashboard" default:"127.0.0.1:0" doc:"Address on which a local run serves the dashboard, or \"off\". Port 0 picks a free one."`
	TensorBoard            bool   `toml:"tensorboard" doc:"Mirror metrics to tensorboard/ in the run directory."`
	WandbProject           string `toml:"wandb_project" doc:"Mirror metrics to this Weights & Biases project."`
	WandbEntity            string `toml:"wandb_entity" doc:"The user or team that owns that project."`
}

// Broker is [broker].
type Broker struct {
	Sync      string  `toml:"sync" default:"interval" enum:"interval,always" doc:"When the embedded broker syncs to disk: every second, or on every write at several times the CPU."`
	AckWait   Seconds `toml:"ack_wait_seconds" derived:"10, or 1 for every 2,000 of rollout.max_concurrent_rollouts, up to 60" gt:"0" doc:"Silence after which a worker's attempts go to another. Each attempt sends three heartbeats in that time."`
	Lease     Seconds `toml:"lease_seconds" default:"10" gt:"0" doc:"Silence after which a standby takes over from a decider."`
	Snapshot  Seconds `toml:"snapshot_seconds" default:"10" gt:"0" doc:"How often the monitor syncs the run directory, snapshots the log and trims it."`
	MinFreeMB int     `toml:"min_free_mb" default:"512" min:"0" doc:"Stop admitting work when the disk has less than this left, beyond room for the open work and a checkpoint."`
}

// Bundle is [bundle].
type Bundle struct {
	Include []string `toml:"include" doc:"Patterns of files to pack. Empty means the config's whole folder."`
	Exclude []string `toml:"exclude" doc:"Patterns of files to leave out. Keys, .env files and run directories are always left out."`
	Python  []string `toml:"python" doc:"Python requirements of your code, as pip writes them."`
	Setup   string   `toml:"setup" doc:"A shell command, such as \"npm ci\", that each worker runs once in the bundle's folder."`
	Secrets []string `toml:"secrets" doc:"Names of the environment variables that your code needs. A worker that lacks one declines the run."`
}
