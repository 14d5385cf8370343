package config

import (
	"path/filepath"
	"regexp"
	"strings"
)

var (
	// namePattern is what may stand in a NATS subject and a metric's name.
	namePattern = regexp.MustCompile(`^[A-Za-z0-9_-]{1,64}$`)
	notInName   = regexp.MustCompile(`[^A-Za-z0-9_-]+`)
)

// fill sets a key that the config leaves out.
func fill[T any](l *loader, path string, target *T, value T) {
	if !l.given(path) {
		*target = value
	}
}

// derive fills in the defaults that depend on other keys.
func (l *loader) derive() {
	t, sft := &l.Training, l.Recipe == "sft"
	if l.Model.BaseModel == "sim" {
		fill(l, "backend.kind", &l.Backend.Kind, "sim")
	}
	if l.Backend.Kind == "sim" {
		fill(l, "model.base_model", &l.Model.BaseModel, "sim")
	}
	fill(l, "model.lora_alpha", &l.Model.LoraAlpha, 2*float64(l.Model.LoraRank))
	if t.NumEpochs == 0 && !sft {
		fill(l, "training.max_steps", &t.MaxSteps, 100)
	}
	if t.MaxSteps == 0 && t.NumEpochs == 0 {
		t.NumEpochs = 1
	}
	if t.Mode == "sync" {
		t.MaxStepsOffPolicy, t.MaxPolicyDeltaInTrajectory, t.AdmissionStepsAhead = 0, 0, 0
	}
	loss, episodes := "cispo", t.GroupSize*t.GroupsPerStep
	if sft {
		loss, episodes = "cross_entropy", t.BatchSize
	}
	fill(l, "training.loss_fn", &t.LossFn, loss)
	fill(l, "training.loss_token_budget", &t.LossTokenBudget, episodes*l.Sampling.MaxGenerationTokens)
	fill(l, "training.max_group_losses", &t.MaxGroupLosses, max(0, t.GroupSize-2))
	fill(l, "training.max_consecutive_unusable_groups", &t.MaxConsecutiveUnusableGroups, max(64, 8*t.GroupsPerStep))
	fill(l, "output.run_name", &l.Output.RunName, runName(l.File, l.Dir))

	l.deriveGraders("graders", l.Graders)
	for i, env := range l.Environments {
		l.deriveGraders(index("environments", i)+".graders", env.Graders)
	}
	for name, set := range l.Eval.Sets {
		path := "eval.sets." + name
		l.deriveGraders(path+".graders", set.Graders)
		fill(l, path+".max_concurrent_rollouts", &set.MaxConcurrentRollouts, max(set.SamplesPerTask, l.Rollout.MaxConcurrentRollouts/4))
		l.Eval.Sets[name] = set
	}
	// Heartbeats then come at no more than 6,000 a second, up to 120,000 in flight.
	fill(l, "broker.ack_wait_seconds", &l.Broker.AckWait, Seconds(min(max(10, l.Rollout.MaxConcurrentRollouts/2000), 60)))
	var longest Seconds
	for _, env := range l.AllEnvs() {
		longest = max(longest, env.Runtime.Config.AgentTimeout)
		if env.Runtime.Kind == "harbor" && l.Sandbox.Provider == "" {
			l.Sandbox.Provider = "docker"
		}
	}
	fill(l, "rollout.rollout_timeout_seconds", &l.Rollout.RolloutTimeout, 2*longest+l.Rollout.SetupTimeout)
	fill(l, "sandbox.ttl_seconds", &l.Sandbox.TTL, l.Rollout.RolloutTimeout+300)
}

func (l *loader) deriveGraders(path string, graders []Grader) {
	for i := range graders {
		g, at := &graders[i], index(path, i)
		fill(l, at+".name", &g.Name, g.Kind)
		fill(l, at+".timeout_seconds", &g.Timeout, l.Rollout.Grading.Timeout)
		pool := "default"
		if g.Kind == "external" {
			pool = g.Name
		}
		fill(l, at+".pool", &g.Pool, pool)
	}
}

// runName is the name of the config's folder, and of its file if that is not train.toml.
func runName(file, dir string) string {
	name := filepath.Base(dir)
	if base := filepath.Base(file); base != FileName {
		name += "-" + strings.TrimSuffix(base, filepath.Ext(base))
	}
	if name = strings.Trim(notInName.ReplaceAllString(name, "-"), "-"); name == "" {
		return "run"
	}
	return name[:min(len(name), 64)]
}
