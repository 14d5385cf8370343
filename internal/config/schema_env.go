package config

// Runtime is [runtime], or an environment's or eval set's own.
type Runtime struct {
	Kind   string        `toml:"kind" default:"chat" enum:"chat,python,host,command,http,openenv,harbor" doc:"What plays an episode."`
	Files  Files         `toml:"files" doc:"Where the tasks come from."`
	Config RuntimeConfig `toml:"config" doc:"The runtime's settings."`
}

// Files is [runtime.files].
type Files struct {
	Tasks    Source `toml:"tasks" doc:"A file (JSON Lines, JSON, CSV, TSV or Parquet), a folder of Harbor tasks, or a table with these keys. Required."`
	MaxTasks int    `toml:"max_tasks" min:"0" doc:"Use only the first this many tasks. 0 means all."`
}

// Source names tasks. A config may give Path alone, as a string.
type Source struct {
	Path      string `toml:"path" doc:"A file or folder, relative to the config's folder."`
	Format    string `toml:"format" enum:",jsonl,json,csv,tsv,parquet" doc:"The file's format, where its name does not say."`
	Separator string `toml:"separator" doc:"What separates a CSV file's columns, where that is ambiguous."`
	Encoding  string `toml:"encoding" doc:"The file's encoding, such as \"windows-1252\", where it is neither UTF-8 nor marked UTF-16."`
	Dataset   string `toml:"dataset" doc:"A data set on the Hugging Face Hub, instead of path."`
	Config    string `toml:"config" doc:"The data set's configuration."`
	Split     string `toml:"split" default:"train" doc:"The data set's split."`
	Revision  string `toml:"revision" doc:"The data set's branch, tag or commit."`
}

// RuntimeConfig is [runtime.config].
type RuntimeConfig struct {
	AgentTimeout Seconds `toml:"agent_timeout_seconds" default:"600" gt:"0" doc:"Time that the agent has for an episode. Time queued at the sampler does not count."`

	PromptField    string      `toml:"prompt_field" default:"prompt" for:"chat,openenv" doc:"The task's field that holds the prompt."`
	SystemPrompt   string      `toml:"system_prompt" for:"chat,openenv,harbor" doc:"A system message to put first."`
	PromptTemplate string      `toml:"prompt_template" for:"chat,openenv" doc:"The prompt, with {field} standing for the task's fields."`
	Tools          []Tool      `toml:"tools" for:"chat" doc:"Tools that run as commands."`
	MCPServers     []MCPServer `toml:"mcp_servers" for:"chat" doc:"MCP servers whose tools the model may call."`
	MaxTurns       int         `toml:"max_turns" default:"16" min:"1" for:"chat,openenv,harbor" doc:"Most model calls in an episode."`

	Episode          string         `toml:"episode" for:"python" doc:"Your Episode class, as \"module:Class\"."`
	Options          map[string]any `toml:"options" for:"python,host,command,http,openenv" doc:"Anything that your own code wants to be told."`
	Hosts            int            `toml:"hosts" min:"0" for:"python,host" doc:"Most processes on each worker that share the episodes. 0 means one for each CPU, from 2 to 8."`
	BlockedTimeout   Seconds        `toml:"blocked_seconds" default:"60" gt:"0" for:"python,host" doc:"Replace a host that has not answered for this long."`
	Command          []string       `toml:"command" for:"command,host,http,openenv" doc:"The agent or host program; for http and openenv, a server to start."`
	URL              string         `toml:"url" for:"http,openenv" doc:"Address of the agent service or OpenEnv server."`
	APIKeyEnv        string         `toml:"api_key_env" for:"http,openenv" doc:"Environment variable whose value is sent to url as a bearer token."`
	Action           map[string]any `toml:"action" for:"openenv" doc:"The action's fields, with {reply} standing for the model's reply."`
	UseTools         bool           `toml:"use_tools" for:"openenv" doc:"Offer the environment's tools to the model, and send its calls as actions."`
	ObservationField string         `toml:"observation_field" for:"openenv" doc:"The observation's field to show the model. Empty shows the whole observation."`

	StartSandbox bool     `toml:"sandbox" for:"python,host,command,http" doc:"Start the episode's main sandbox before the agent, off its clock. Otherwise it starts on first use."`
	SandboxFiles string   `toml:"sandbox_files" for:"python,host,command,http" doc:"A folder whose files the main sandbox's working folder starts with."`
	ScoreCommand []string `toml:"score_command" for:"python,host,command,http" doc:"A grader that runs in the main sandbox once the agent's processes are dead."`
	ScoreFiles   string   `toml:"score_files" for:"python,host,command,http" doc:"A folder that is copied to /tests only then."`
	Artifacts    []string `toml:"artifacts" for:"python,host,command,http" doc:"Files and folders of the main sandbox to keep for verifier graders."`
	AgentFiles   string   `toml:"agent_files" for:"harbor,command" doc:"A folder that is copied to /agent for an agent that runs inside."`

	Agent           []string `toml:"agent" default:"bash" for:"harbor" doc:"\"bash\" (built in), \"oracle\" (runs the task's solution), \"nop\" (does nothing), or your agent's command."`
	AgentLocation   string   `toml:"agent_location" default:"outside" enum:"outside,inside" for:"harbor,command" doc:"Whether the agent's command runs on the worker or in the sandbox."`
	CommandTimeout  Seconds  `toml:"command_timeout_seconds" default:"120" gt:"0" for:"harbor" doc:"Time for one command of the bash agent."`
	KeepProcesses   []string `toml:"keep_processes" for:"harbor" doc:"Patterns of the tasks whose tests need what the agent left running. For the others it is killed first."`
	RewardKeys      []string `toml:"reward_keys" for:"harbor" doc:"Keys of reward.json that count. Empty means \"reward\", or a sole key; the others are metrics."`
	OnMissingReward Outcome  `toml:"on_missing_reward" default:"error" enum:"error" for:"harbor,python,host,command,http" doc:"What it is when a task's tests or score_command fail, time out or give no finite reward: an error, or this reward."`
	StepRewardMean  string   `toml:"step_reward_mean" default:"all" enum:"all,reached" for:"harbor" doc:"Average a multi-step task over all its steps, or over those reached, which rewards stopping early."`
}

// Tool is one of [[runtime.config.tools]].
type Tool struct {
	Name        string         `toml:"name" doc:"The name that the model calls. Required."`
	Description string         `toml:"description" doc:"What the model is told about the tool."`
	Parameters  map[string]any `toml:"parameters" doc:"JSON Schema of the arguments."`
	Command     []string       `toml:"command" doc:"A program that reads the arguments as JSON on standard input and prints the result. Required."`
	Timeout     Seconds        `toml:"timeout_seconds" default:"60" gt:"0" doc:"Time for one call."`
}

// MCPServer is one of [[runtime.config.mcp_servers]].
type MCPServer struct {
	Name       string   `toml:"name" doc:"A name for error messages."`
	Command    []string `toml:"command" doc:"A server to start, spoken to over standard input and output."`
	URL        string   `toml:"url" doc:"A running server's address, instead of command."`
	APIKeyEnv  string   `toml:"api_key_env" doc:"Environment variable whose value is sent to url as a bearer token."`
	Tools      []string `toml:"tools" doc:"The tools to offer. Empty means all."`
	PerEpisode bool     `toml:"per_episode" doc:"Give each episode a process or session of its own, for a server that keeps state."`
	Timeout    Seconds  `toml:"timeout_seconds" default:"60" gt:"0" doc:"Time for one call."`
}

// Grader is one of [[graders]].
type Grader struct {
	Name      string  `toml:"name" derived:"its kind" doc:"The name of its reward."`
	Kind      string  `toml:"kind" default:"exact" enum:"exact,contains,regex,numeric,json,command,python,host,http,judge,verifier,external" doc:"How it scores."`
	Weight    float64 `toml:"weight" default:"1" doc:"Its share of the reward. 0 only reports the score."`
	Optional  bool    `toml:"optional" doc:"Keep an episode to which this grader gives no score."`
	Timeout   Seconds `toml:"timeout_seconds" derived:"rollout.grading.timeout_seconds" gt:"0" doc:"Time to score one episode or group."`
	OnTimeout Outcome `toml:"on_timeout" default:"error" enum:"error" doc:"What a timeout is: an error, or this score."`
	Pool      string  `toml:"pool" derived:"\"default\"; its name for external" doc:"The pool of grader workers that runs it."`
	Scope     string  `toml:"scope" default:"episode" enum:"episode,group" for:"command,python,host,http,judge,external" doc:"Score each episode alone, or compare a group's members."`

	AnswerField   string         `toml:"answer_field" default:"answer" for:"exact,contains,regex,numeric,json,judge" doc:"The task's field that holds the right answer."`
	Answer        string         `toml:"answer" for:"exact,contains,regex,numeric,json" doc:"The right answer for every task, instead of answer_field."`
	Extract       string         `toml:"extract" for:"exact,contains,regex,numeric,json" doc:"What to take from the reply: \"boxed\", \"last_number\" or a regular expression. Empty takes all of it."`
	AnswerExtract string         `toml:"answer_extract" for:"exact,contains,regex,numeric,json" doc:"The same, for the answer."`
	IgnoreCase    bool           `toml:"ignore_case" for:"exact,contains,regex" doc:"Treat upper and lower case alike."`
	Pattern       string         `toml:"pattern" for:"regex" doc:"What the reply must match. Empty takes the pattern from answer_field."`
	Tolerance     float64        `toml:"tolerance" default:"1e-6" min:"0" for:"numeric" doc:"Largest difference that counts as equal."`
	Schema        map[string]any `toml:"schema" for:"json" doc:"A JSON Schema that the reply must satisfy."`

	Command  []string       `toml:"command" for:"command,host,verifier" doc:"The program to run, in the config's folder or a verifier's sandbox. A verifier without one runs Harbor tasks' separate verifiers."`
	Files    string         `toml:"files" for:"verifier" doc:"A folder that is copied to /tests in the verifier's sandbox."`
	Image    string         `toml:"image" for:"verifier" doc:"The verifier's image, instead of [sandbox]'s."`
	Hosts    int            `toml:"hosts" min:"0" for:"python,host" doc:"Most processes on each worker that share the grading. 0 means one for each CPU, from 2 to 8."`
	Function string         `toml:"function" for:"python" doc:"Your reward function, as \"module:function\"."`
	Options  map[string]any `toml:"options" for:"command,python,host,http,judge,verifier,external" doc:"Anything that your own code wants to be told."`

	URL               string  `toml:"url" for:"http,judge" doc:"Address of the grader, or the judge's OpenAI-compatible base URL."`
	APIKeyEnv         string  `toml:"api_key_env" for:"http,judge" doc:"Environment variable whose value is sent to url as a bearer token."`
	Model             string  `toml:"model" for:"judge" doc:"The judge's model."`
	Rubric            string  `toml:"rubric" for:"judge" doc:"What the judge is to look for."`
	MaxScore          float64 `toml:"max_score" default:"10" gt:"0" for:"judge" doc:"The top of the judge's scale. Scores are divided by it."`
	MaxRetries        int     `toml:"max_retries" default:"3" min:"0" for:"http,judge" doc:"Times that a failed request is sent again."`
	RequestsPerMinute float64 `toml:"requests_per_minute" min:"0" for:"http,judge" doc:"Rate limit on each worker. 0 means none."`
}

// Environment is one of [[environments]].
type Environment struct {
	Name    string   `toml:"name" doc:"Its name in metrics and transcripts. Required."`
	Weight  float64  `toml:"weight" default:"1" gt:"0" doc:"Its share of the trained groups."`
	Runtime Runtime  `toml:"runtime" same:"runtime" doc:"Its own runtime. Keys left out come from [runtime] when the kinds agree."`
	Graders []Grader `toml:"graders" same:"graders" doc:"Its own graders, instead of [[graders]]."`
}

// Eval is [eval].
type Eval struct {
	EverySteps int                `toml:"every_steps" min:"0" doc:"Score the sets every this many steps. They are always scored before the first step and after the last."`
	PassReward float64            `toml:"pass_reward" default:"1" doc:"The reward from which an episode counts as a pass in pass@k."`
	Sets       map[string]EvalSet `toml:"sets" doc:"The sets, by name. For sft, a set gives a validation loss."`
}

// EvalSet is one of [eval.sets].
type EvalSet struct {
	Environment           string   `toml:"environment" doc:"Which of [[environments]] it inherits from. Empty means the first."`
	SamplesPerTask        int      `toml:"samples_per_task" default:"1" min:"1" max:"4096" doc:"Episodes of each task."`
	MaxConcurrentRollouts int      `toml:"max_concurrent_rollouts" derived:"a quarter of rollout.max_concurrent_rollouts" min:"1" doc:"Its episodes outstanding at once, until training is over."`
	Runtime               Runtime  `toml:"runtime" same:"runtime" doc:"Its tasks, which it must name, and whatever else differs from training."`
	Graders               []Grader `toml:"graders" same:"graders" doc:"Its own graders, instead of training's."`
	Sampling              Sampling `toml:"sampling" same:"sampling" doc:"Whatever differs from [sampling]."`
}

// Sandbox is [sandbox].
type Sandbox struct {
	Provider        string   `toml:"provider" enum:",bubblewrap,docker,kubernetes,daytona,blaxel" doc:"What isolates an agent. Empty means no sandboxes; the harbor runtime then uses docker."`
	Image           string   `toml:"image" doc:"The image of a sandbox that names none."`
	Build           string   `toml:"build" doc:"A folder with a Dockerfile, instead of image."`
	Workdir         string   `toml:"workdir" doc:"Where commands start. Empty means the image's folder, or /workspace on bubblewrap."`
	CPUs            float64  `toml:"cpus" default:"1" gt:"0" doc:"Processors of each sandbox."`
	MemoryMB        int      `toml:"memory_mb" default:"2048" min:"1" doc:"Memory of each sandbox."`
	DiskMB          int      `toml:"disk_mb" default:"2048" min:"1" doc:"Disk of each sandbox, where the provider can limit it."`
	MaxProcesses    int      `toml:"max_processes" default:"256" min:"1" doc:"Processes of each sandbox."`
	TTL             Seconds  `toml:"ttl_seconds" derived:"rollout.rollout_timeout_seconds + 300" gt:"0" doc:"Age at which a sandbox ends, even if nobody releases it."`
	Network         bool     `toml:"network" doc:"Give sandboxes a network. A Harbor task decides for itself."`
	WreckedReward   float64  `toml:"wrecked_reward" doc:"The reward of an episode whose agent left its sandbox unable to run commands or tests."`
	AllowEnv        []string `toml:"allow_env" doc:"The worker's environment variables that a Harbor task may read."`
	Registry        string   `toml:"registry" doc:"Where built images are pushed for remote providers."`
	Namespace       string   `toml:"namespace" doc:"The Kubernetes namespace of the Pods."`
	Region          string   `toml:"region" doc:"The region, on Daytona or Blaxel."`
	RuntimeClass    string   `toml:"runtime_class" doc:"The Pods' runtime class on Kubernetes, such as \"gvisor\"."`
	ImagePullSecret string   `toml:"image_pull_secret" doc:"The Kubernetes secret with which Pods pull from the registry."`
	BlaxelAPIImage  string   `toml:"blaxel_api_image" default:"ghcr.io/blaxel-ai/sandbox:latest" doc:"The image from which Blaxel's API server is copied into yours."`
}
