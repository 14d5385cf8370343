// Rollmill post-trains language models with reinforcement learning.
package main

import (
	"context"
	"errors"
	"fmt"
	"os"
	"os/signal"
	"syscall"

	"github.com/spf13/cobra"

	"github.com/rollmill/rollmill/internal/buildinfo"
	"github.com/rollmill/rollmill/internal/config"
	"github.com/rollmill/rollmill/internal/heap"
	"github.com/rollmill/rollmill/internal/input"
	"github.com/rollmill/rollmill/internal/telemetry"
)

// The groups of commands in --help.
const (
	groupTrain   = "train"
	groupResults = "results"
	groupFleet   = "fleet"
)

var commands []func() *cobra.Command

// register adds a command. Each command's file calls it from init.
func register(command func() *cobra.Command) { commands = append(commands, command) }

func main() {
	heap.Pace()
	os.Exit(profiled(func() int { return execute(interruptible(), os.Args[1:]) }))
}

// profiled runs a command, and profiles it if ROLLMILL_PROFILE names a folder. A command does not fail for want of a profile.
func profiled(command func() int) int {
	report := func(err error) {
		if err != nil {
			fmt.Fprintln(os.Stderr, "ROLLMILL_PROFILE:", input.Escape(err.Error()))
		}
	}
	if dir := os.Getenv("ROLLMILL_PROFILE"); dir != "" {
		stop, err := telemetry.Profile(dir)
		if report(err); err == nil {
			defer func() { report(stop()) }()
		}
	}
	return command()
}

// execute runs a command line and returns the exit code.
func execute(ctx context.Context, args []string) int {
	root, understood := newRoot(), false
	for _, command := range root.Commands() {
		beforeRun(command, func() error {
			understood = true
			return config.LoadEnv(".")
		})
	}
	root.SetArgs(expandKeyFlags(args))
	command, err := root.ExecuteContextC(ctx)
	if err == nil {
		return 0
	}
	var stop interrupt
	interrupted := errors.As(context.Cause(ctx), &stop)
	if !interrupted || !errors.Is(err, context.Canceled) {
		fmt.Fprintln(os.Stderr, input.Escape(err.Error()))
	}
	switch {
	case interrupted:
		return stop.code()
	case !understood:
		fmt.Fprintf(os.Stderr, "usage: %s\nSee `%s --help`.\n", command.UseLine(), command.CommandPath())
		return 2
	case input.Is(err):
		return 2
	}
	return 1
}

func newRoot() *cobra.Command {
	root := &cobra.Command{
		Use:   "rollmill",
		Short: "Post-train language models with reinforcement learning",
		Long: `Rollmill post-trains language models with reinforcement learning. You bring tasks, an agent
and a grader; it plays the attempts, records the exact tokens, grades them and feeds a trainer.`,
		Example: `  rollmill run examples/simulated       the whole pipeline on a simulated model, in seconds
  rollmill run examples/hidden-answer   train a real model on the CPU
  rollmill init my-task                 start your own`,
		Version:       buildinfo.Version(),
		SilenceErrors: true,
		SilenceUsage:  true,
	}
	root.SetFlagErrorFunc(suggestFlag)
	root.AddGroup(
		&cobra.Group{ID: groupTrain, Title: "Train:"},
		&cobra.Group{ID: groupResults, Title: "Use the results:"},
		&cobra.Group{ID: groupFleet, Title: "Run on many machines:"},
	)
	for _, command := range commands {
		root.AddCommand(command())
	}
	return root
}

// beforeRun calls hook once cobra has accepted the flags and arguments of a command or of any below it.
func beforeRun(command *cobra.Command, hook func() error) {
	if run := command.RunE; run != nil {
		command.RunE = func(c *cobra.Command, args []string) error {
			if err := hook(); err != nil {
				return err
			}
			return run(c, args)
		}
	}
	for _, sub := range command.Commands() {
		beforeRun(sub, hook)
	}
}

// interrupt is the cause of a context that a signal ended.
type interrupt struct{ syscall.Signal }

func (i interrupt) Error() string { return i.String() }
func (i interrupt) Unwrap() error { return context.Canceled }
func (i interrupt) code() int     { return 128 + int(i.Signal) }

// interruptible returns a context that the first signal ends. The second ends the process.
func interruptible() context.Context {
	ctx, cancel := context.WithCancelCause(context.Background())
	signals := make(chan os.Signal, 2)
	signal.Notify(signals, syscall.SIGINT, syscall.SIGTERM)
	if !signal.Ignored(syscall.SIGHUP) { // as under nohup
		signal.Notify(signals, syscall.SIGHUP)
	}
	go func() {
		first := <-signals
		// Ctrl-C also ends the `tee` that reads our output, and a write to it must not cut the stop short.
		signal.Notify(make(chan os.Signal, 1), syscall.SIGPIPE)
		cancel(interrupt{first.(syscall.Signal)})
		for next := range signals {
			// A terminal that closes sends two hangups: its own and the shell's.
			if next != syscall.SIGHUP {
				os.Exit(interrupt{next.(syscall.Signal)}.code())
			}
		}
	}()
	return ctx
}
