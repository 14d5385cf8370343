//go:build bench

package bench

import (
	"context"
	"errors"
	"log"
	"os"
	"strings"
	"time"

	"github.com/nats-io/nats.go"
	"github.com/nats-io/nats.go/jetstream"

	"github.com/rollmill/rollmill/internal/backend"
	"github.com/rollmill/rollmill/internal/backend/remote"
	"github.com/rollmill/rollmill/internal/bus"
	"github.com/rollmill/rollmill/internal/heap"
	"github.com/rollmill/rollmill/pkg/messages"
)

func must[T any](value T, err error) T {
	if err != nil {
		log.Fatal(err)
	}
	return value
}

// runFloor is the least that an episode could cost: one sampler call, decoded, and its four facts, its tokens, its
// heartbeats and its acks through JetStream on disk, with one reader. Nothing is decided, archived, trimmed or trained.
func runFloor(w workload) error {
	heap.Pace()
	ctx := context.Background()
	broker := must(bus.StartBroker(bus.BrokerOptions{Dir: w.Dir}))
	js := must(jetstream.New(must(nats.Connect(broker.URL(), nats.Token(broker.Token())))))
	stream := must(js.CreateStream(ctx, jetstream.StreamConfig{Name: "log", Subjects: []string{"log.*"}}))
	must(js.CreateStream(ctx, jetstream.StreamConfig{Name: "bulk"}))
	sampler := must(remote.New(remote.Options{URL: w.URL, Model: "sim"}))
	row := []byte(strings.Repeat("x", promptTokens+200))
	request := backend.SampleRequest{Prompt: make(messages.IDs, promptTokens), MaxTokens: w.Tokens, Temperature: 1}

	consume := func(subject string, ack jetstream.AckPolicy, handle jetstream.MessageHandler) {
		config := jetstream.ConsumerConfig{FilterSubject: subject, AckPolicy: ack, AckWait: 10 * time.Second}
		if ack == jetstream.AckExplicitPolicy {
			config.MaxAckPending = -1
		}
		must(must(stream.CreateConsumer(ctx, config)).Consume(handle, jetstream.PullMaxBytes(8<<20)))
	}
	consume("log.attempt", jetstream.AckExplicitPolicy, func(job jetstream.Msg) {
		go func() {
			var heartbeat *time.Timer
			heartbeat = time.AfterFunc(time.Hour, func() { _ = job.InProgress(); heartbeat.Reset(10 * time.Second / 3) })
			heartbeat.Reset(10 * time.Second / 3)
			defer heartbeat.Stop()
			must(js.Publish(ctx, "log.start", row[:100]))
			sample := must(sampler.Sample(ctx, request))
			must(js.Publish(ctx, "bulk", append(append(request.Prompt.Bytes(), sample.IDs.Bytes()...), sample.Logprobs.Bytes()...)))
			must(js.Publish(ctx, "log.episode", append([]byte(sample.Text), row...)))
			_ = job.Ack()
		}()
	})
	consume("log.episode", jetstream.AckExplicitPolicy, func(job jetstream.Msg) {
		go func() {
			must(js.Publish(ctx, "log.grade", row[:150]))
			_ = job.Ack()
		}()
	})
	consume("log.*", jetstream.AckNonePolicy, func(fact jetstream.Msg) {
		if fact.Subject() == "log.grade" {
			must(js.PublishAsync("log.attempt", row))
		}
	})
	for range w.InFlight {
		must(js.Publish(ctx, "log.attempt", row))
	}
	_, err := os.Stdin.Read(make([]byte, 1))
	return errors.Join(errors.New("the benchmark has ended"), err)
}
