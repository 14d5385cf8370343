package bus

import (
	"context"
	"errors"
	"fmt"
	"strings"
	"sync"
	"time"

	"github.com/nats-io/nats.go"
	"github.com/nats-io/nats.go/jetstream"

	"github.com/rollmill/rollmill/pkg/messages"
)

// QueueOptions names a work queue: a durable consumer of a run's log that all workers of one pool share.
type QueueOptions struct {
	Name     string
	Subjects []string
	// AckWait is how long a job may go without a heartbeat before it is delivered again.
	AckWait time.Duration
}

// QueueInfo is the broker's count of a queue's work. It is a hint: only the log says what is done.
type QueueInfo struct {
	Name    string `json:"name"`
	Waiting uint64 `json:"waiting"`
	Running int    `json:"running"`
}

// Job is one delivery of a record to a worker.
type Job struct {
	Record
	// Deliveries counts the times that the broker has handed the record out, this one included.
	Deliveries int
	// Suspect means that the work may be done or under way: the record was delivered before, or it is older than this
	// worker's link to the queue, and the broker may have forgotten a delivery or an ack.
	Suspect bool

	nc    *nats.Conn
	reply string
}

// Ack says that the job's result is in the log. A lost ack only costs another delivery.
func (j *Job) Ack() { j.answer(ack) }

// Heartbeat says that the job is still being worked on.
func (j *Job) Heartbeat() { j.answer(inProgress) }

// Return hands the job back, to be delivered again after a delay.
func (j *Job) Return(delay time.Duration) { j.answer(fmt.Appendf(nil, `-NAK {"delay":%d}`, delay)) }

var ack, inProgress = []byte("+ACK"), []byte("+WPI")

func (j *Job) answer(text []byte) { _ = j.nc.Publish(j.reply, text) }

// Queue is one worker's link to a work queue. It fetches nothing ahead: a job comes only for a Pull.
type Queue struct {
	log     *Log
	name    string
	inbox   string
	sub     *nats.Subscription
	horizon uint64
	broken  chan struct{}
	once    sync.Once
}

// OpenQueue creates the queue if need be. It calls deliver with each job, and unfilled with the number of jobs that an
// ended pull did not bring; neither may block. After Broken, close the queue and open it again.
func (l *Log) OpenQueue(ctx context.Context, o QueueOptions, deliver func(*Job), unfilled func(int)) (*Queue, error) {
	q := &Queue{log: l, name: safeName(o.Name), inbox: l.bus.nc.NewInbox(), broken: make(chan struct{})}
	reconnected := l.bus.nextReconnect()
	if err := l.CreateQueue(ctx, o); err != nil {
		return nil, err
	}
	info, err := l.Info(ctx)
	if err != nil {
		return nil, err
	}
	q.horizon = info.Last
	q.sub, err = l.bus.nc.Subscribe(q.inbox, func(m *nats.Msg) {
		if record, d, ok := readDelivery(m); ok {
			l.bus.share(&record)
			suspect := d.count > 1 || record.Seq <= q.horizon
			deliver(&Job{Record: record, Deliveries: int(d.count), Suspect: suspect, nc: l.bus.nc, reply: m.Reply})
		} else if n, broken := pullStatus(m); broken {
			q.Break()
		} else if n > 0 {
			unfilled(n)
		}
	})
	if err != nil {
		return nil, err
	}
	go func() {
		select {
		case <-reconnected:
			q.Break()
		case <-q.broken:
		}
	}()
	return q, q.sub.SetPendingLimits(-1, -1) // Pulls bound what can be pending.
}

// CreateQueue makes a queue without taking from it, so that its work is counted before any worker exists.
func (l *Log) CreateQueue(ctx context.Context, o QueueOptions) error {
	cfg := jetstream.ConsumerConfig{
		Durable: safeName(o.Name), FilterSubjects: o.Subjects, AckPolicy: jetstream.AckExplicitPolicy, AckWait: o.AckWait,
		// Only the scheduler limits concurrency, and only the log counts tries.
		MaxDeliver: -1, MaxAckPending: -1, MaxWaiting: 1 << 16,
	}
	queue, err := fetch(ctx, func(ctx context.Context) (jetstream.Consumer, error) {
		return l.bus.js.CreateOrUpdateConsumer(ctx, l.stream, cfg)
	})
	if err != nil {
		return l.wrap("open a queue of", err)
	}
	// After a power cut that took every service too, no reader is left to notice that the log lost its tail.
	info, err := l.Info(ctx)
	if err == nil && queue.CachedInfo().Delivered.Stream > info.Last {
		err = l.RebuildQueues(ctx)
	}
	return err
}

// Pull asks for up to n jobs, which may come until expires has passed.
func (q *Queue) Pull(n int, expires time.Duration) {
	if q.log.bus.pull(q.log.stream, q.name, q.inbox, n, expires) != nil {
		q.Break()
	}
}

// Broken closes when pulls may have been lost: the connection dropped, or the queue was deleted or changed leader.
func (q *Queue) Broken() <-chan struct{} { return q.broken }

// Break closes Broken.
func (q *Queue) Break() { q.once.Do(func() { close(q.broken) }) }

// Close ends this worker's pulls. Jobs that are already on their way are still delivered, and can be acked.
func (q *Queue) Close() {
	q.Break()
	if q.sub.Drain() != nil {
		_ = q.sub.Unsubscribe()
	}
}

// readerPrefix starts the name of each consumer that only follows the log.
const readerPrefix = "reader-"

// Queues counts the work in each of the run's queues.
func (l *Log) Queues(ctx context.Context) ([]QueueInfo, error) {
	list, err := fetch(ctx, func(ctx context.Context) ([]QueueInfo, error) {
		stream, err := l.bus.js.Stream(ctx, l.stream)
		if err != nil {
			return nil, err
		}
		// By name, since a list with details waits seconds for the readers of a node that is lost.
		var names []string
		consumers := stream.ConsumerNames(ctx)
		for name := range consumers.Name() {
			if !strings.HasPrefix(name, readerPrefix) {
				names = append(names, name)
			}
		}
		var list []QueueInfo
		for _, name := range names {
			if c, err := stream.Consumer(ctx, name); err == nil {
				list = append(list, QueueInfo{Name: name, Waiting: c.CachedInfo().NumPending, Running: c.CachedInfo().NumAckPending})
			} else if !errors.Is(err, jetstream.ErrConsumerNotFound) {
				return nil, err
			}
		}
		return list, consumers.Err()
	})
	return list, l.wrap("list the queues of", err)
}

// RebuildQueues makes every queue deliver the whole log again. A queue remembers sequences, so after a lost tail it
// would take new records for ones that it has already handed out. Workers skip what the log shows as done.
func (l *Log) RebuildQueues(ctx context.Context) error {
	queues, err := l.Queues(ctx)
	if err != nil {
		return err
	}
	for _, q := range queues {
		var cfg *jetstream.ConsumerConfig
		err := retry(ctx, func(ctx context.Context) error {
			if cfg == nil {
				old, err := l.bus.js.Consumer(ctx, l.stream, q.Name)
				if err != nil {
					return err
				}
				cfg = &old.CachedInfo().Config
			}
			if err := l.bus.js.DeleteConsumer(ctx, l.stream, q.Name); err != nil && !errors.Is(err, jetstream.ErrConsumerNotFound) {
				return err
			}
			_, err := l.bus.js.CreateConsumer(ctx, l.stream, *cfg)
			return err
		})
		if err != nil && !errors.Is(err, jetstream.ErrConsumerNotFound) && !errors.Is(err, jetstream.ErrConsumerExists) {
			return l.wrap("rebuild the queues of", err)
		}
	}
	return nil
}

func (l *Log) holdsSubject(queue string) string {
	return "rollmill-holds." + l.run + "." + safeName(queue)
}

// key names a record even when its sequence has been reused.
func (p Position) key() string { return fmt.Sprintf("%d %d", p.Seq, p.Time.UnixNano()) }

// AnswerHolds tells other workers which jobs of a queue this one holds, until stop is called.
func (l *Log) AnswerHolds(queue string, holds func(Position) bool) (stop func(), err error) {
	sub, err := l.bus.nc.Subscribe(l.holdsSubject(queue), func(m *nats.Msg) {
		var seq uint64
		var nanos int64
		if _, err := fmt.Sscan(string(m.Data), &seq, &nanos); err == nil && holds(Position{seq, time.Unix(0, nanos).UTC()}) {
			_ = m.Respond(nil)
		}
	})
	if err != nil {
		return nil, err
	}
	return func() { _ = sub.Unsubscribe() }, nil
}

// Held asks every worker of a queue whether it holds a job. Only a holder answers, so "no" takes the whole wait.
func (l *Log) Held(ctx context.Context, queue string, at Position, wait time.Duration) bool {
	ctx, cancel := context.WithTimeout(ctx, wait)
	defer cancel()
	for {
		// Ask more than once: after a restart of the broker, the holder may reconnect later than we did.
		once, cancel := context.WithTimeout(ctx, wait/2)
		_, err := l.bus.nc.RequestWithContext(once, l.holdsSubject(queue), []byte(at.key()))
		if err != nil {
			<-once.Done()
		}
		cancel()
		if err == nil || ctx.Err() != nil {
			return err == nil
		}
	}
}

// safeName makes a name fit for a consumer or a key, and keeps different names apart.
func safeName(name string) string {
	safe := strings.Map(func(r rune) rune {
		if isNameRune(r) {
			return r
		}
		return '_'
	}, name)
	if safe == name && name != "" && len(name) <= 128 {
		return name
	}
	return safe[:min(len(safe), 64)] + "-" + string(messages.DigestOf([]byte(name))[:8])
}

func isNameRune(r rune) bool {
	return r == '-' || r == '_' || '0' <= r && r <= '9' || 'a' <= r && r <= 'z' || 'A' <= r && r <= 'Z'
}
