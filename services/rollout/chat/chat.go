// Package chat is the built-in runtime: it asks the task's prompt, and runs the tools that the model calls until the
// model answers without one.
package chat

import (
	"context"
	"encoding/json"
	"fmt"
	"strings"

	"github.com/rollmill/rollmill/pkg/messages"
	"github.com/rollmill/rollmill/services/rollout/ledger"
	"github.com/rollmill/rollmill/services/rollout/play"
	"github.com/rollmill/rollmill/services/rollout/tools"
)

type runtime struct {
	prompt   *Prompt
	tools    *tools.Set
	maxTurns int
}

// Open implements play.Open.
func Open(ctx context.Context, env play.Env) (play.Runtime, error) {
	set, err := tools.Open(ctx, env)
	if err != nil {
		return nil, err
	}
	return &runtime{prompt: NewPrompt(env.Runtime.Config), tools: set, maxTurns: env.Runtime.Config.MaxTurns}, nil
}

func (r *runtime) Close() error { return r.tools.Close() }

func (r *runtime) Play(ctx context.Context, e *play.Episode) error {
	history, err := r.prompt.Messages(e.Attempt.Task.Row)
	if err != nil {
		return play.Fail(messages.CauseRejected, fmt.Errorf("%s: %w", e.Attempt.Task.Where, err))
	}
	call, err := r.tools.For(ctx, e)
	if err != nil {
		return err
	}
	return e.Act(ctx, 0, func(ctx context.Context) error {
		return Loop{Tools: r.tools.Described(), Call: call, MaxTurns: r.maxTurns}.Run(ctx, e, history)
	})
}

// Loop is a tool-calling agent.
type Loop struct {
	// Tools is an array in OpenAI's shape.
	Tools json.RawMessage
	// Call runs one tool. What the model did wrong goes in the message; an error ends the episode.
	Call     func(ctx context.Context, call messages.ToolCall) (messages.Message, error)
	MaxTurns int
}

// Run goes on from a history until a reply calls no tool. It belongs inside the episode's Act.
func (l Loop) Run(ctx context.Context, e *play.Episode, history []messages.Message) error {
	for turn := 1; ; turn++ {
		reply, err := e.Generate(ctx, ledger.Request{Messages: history, Tools: l.Tools})
		if err != nil {
			return err
		}
		if reply.Truncated || len(reply.Message.ToolCalls)+len(reply.Malformed) == 0 {
			return nil
		}
		if history, err = l.answer(ctx, history, reply); err != nil {
			return err
		}
		if turn >= l.MaxTurns {
			return TurnLimit(turn)
		}
	}
}

// answer adds a reply to the history, and the results of its calls.
func (l Loop) answer(ctx context.Context, history []messages.Message, reply *ledger.Reply) ([]messages.Message, error) {
	history = append(history, reply.Message)
	for _, call := range reply.Message.ToolCalls {
		result, err := l.Call(ctx, call)
		if err != nil {
			return nil, err
		}
		result.Role, result.ToolCallID, result.Name = "tool", call.ID, call.Name
		history = append(history, result)
	}
	if len(reply.Malformed) > 0 {
		history = append(history, Malformed(reply))
	}
	return history, nil
}

// TurnLimit is the error by which an agent ends at runtime.config.max_turns.
func TurnLimit(turns int) error {
	return fmt.Errorf("%w: the episode has used its %d model calls (runtime.config.max_turns)", ledger.ErrTurnLimit, turns)
}

// Malformed tells the model about the calls in its reply that could not be read. It is a user's message, because
// templates refuse a tool's result that answers no call.
func Malformed(reply *ledger.Reply) messages.Message {
	return messages.Message{Role: "user", Content: "Error: a tool call could not be read: " + strings.Join(reply.Malformed, "; ") + "."}
}
