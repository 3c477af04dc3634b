//! The leader's list of workers: it admits or refuses those that call, and waits for those that have not.

use super::{
    Cluster, Member, REMINDER, UNRESOLVED,
    handshake::{Acceptor, answer_greeting},
    link::{Link, LinkError},
    strangers::{Lobby, RefusalLog},
    terms::{self, Terms},
};
use crate::{
    failure::{self, Failure, Name},
    observe::{logs::one_line, metrics::MISSING_HOSTS},
    proto::{
        control::Deployment,
        hosts::{Dismissal, Hello, News, Order, Trouble, dismissal::Reason, news, order},
    },
    status::SharedStatus,
};
use axum::serve::Listener;
use std::{
    collections::BTreeMap,
    net::{IpAddr, SocketAddr},
    sync::Arc,
    time::{Duration, Instant},
};
use tokio::{
    net::{TcpListener, TcpStream},
    sync::watch,
    task::JoinSet,
    time::{sleep, timeout},
};
use tokio_util::task::AbortOnDropHandle;
use tracing::{info, warn};

/// An orchestrator may publish the leader's name only some time after starting it.
const NAME_PATIENCE: Duration = Duration::from_secs(120);
const SEAT_MARGIN: Duration = Duration::from_secs(1);
const DISMISSAL: Duration = Duration::from_secs(2);

#[derive(Default)]
struct Seats {
    /// Known once the leader has checked the model.
    terms: Option<Terms>,
    /// Fixed when all hosts have first come together.
    agreed: Option<Deployment>,
    members: BTreeMap<u32, Member>,
    /// What was last heard of each host that is missing.
    notes: BTreeMap<u32, String>,
}

struct Door {
    cluster: Cluster,
    acceptor: Acceptor,
    /// A lobby for each stage, so that callers who say nothing cannot crowd out a worker that has begun.
    awaiting_greeting: Lobby,
    awaiting_proof: Lobby,
    refusals: RefusalLog,
    seats: watch::Sender<Seats>,
}

pub struct Roster {
    door: Arc<Door>,
    _accepting: AbortOnDropHandle<()>,
}

impl Roster {
    pub async fn open(cluster: &Cluster, status: &SharedStatus) -> Result<Self, Failure> {
        let listener = listen(cluster, status).await?;
        if let Ok(address) = listener.local_addr() {
            info!("Listening for the other hosts on {address}");
        }
        let acceptor = Acceptor::new(cluster.token.clone()).map_err(|error| {
            Failure::new(Name::ShardCannotStart, format!("TLS cannot be set up for the other hosts: {error}"))
        })?;
        let door = Arc::new(Door {
            cluster: cluster.clone(),
            acceptor,
            awaiting_greeting: Lobby::default(),
            awaiting_proof: Lobby::default(),
            refusals: RefusalLog::default(),
            seats: watch::Sender::default(),
        });
        Ok(Self {
            door: door.clone(),
            _accepting: AbortOnDropHandle::new(tokio::spawn(door.accept(listener))),
        })
    }

    /// How many connections callers can hold before they have shown the token.
    pub fn max_callers(&self) -> usize {
        self.door.awaiting_greeting.capacity + self.door.awaiting_proof.capacity
    }

    pub fn admit_on(&self, terms: Terms) {
        self.door.seats.send_modify(|seats| seats.terms = Some(terms));
    }

    /// Waits, without a deadline, for every worker. The first time, `deployment` is lowered to fit them all.
    pub(in crate::supervisor) async fn gather(
        &self,
        deployment: &mut Deployment,
        status: &SharedStatus,
    ) -> Vec<Member> {
        let (mut seats, reason) = (self.door.seats.subscribe(), status.borrow().reason.clone());
        loop {
            let missing = seats.borrow_and_update().missing(self.door.cluster.hosts);
            metrics::gauge!(MISSING_HOSTS).set(missing.len() as f64);
            if missing.is_empty() {
                break;
            }
            let missing = missing.join("; ");
            info!("Waiting for {missing}");
            status.send_modify(|status| status.reason = format!("waiting for {missing}"));
            let _ = timeout(REMINDER, seats.changed()).await;
        }
        status.send_modify(|status| status.reason = reason);
        let members: Vec<_> = seats.borrow().members.values().cloned().collect();
        self.door.seats.send_modify(|seats| {
            if seats.agreed.is_none() {
                let planned = deployment.max_total_tokens;
                members.iter().for_each(|member| terms::fit(deployment, &member.deployment));
                if deployment.max_total_tokens < planned {
                    warn!(
                        "Requests may have {} tokens: no more fit on another host",
                        deployment.max_total_tokens
                    );
                }
                seats.agreed = Some(deployment.clone());
            }
        });
        members
    }

    /// The workers end as the leader does.
    pub async fn dismiss_all(&self, outcome: &Result<(), Failure>) {
        let reason = outcome.as_ref().err().map(|failure| Reason::Failure(failure.into()));
        let mut seats = self.door.seats.subscribe();
        for member in seats.borrow().members.values() {
            member.order(order::Order::Dismissal(Dismissal { reason: reason.clone() }));
        }
        let _ = timeout(DISMISSAL, seats.wait_for(|seats| seats.members.is_empty())).await;
    }
}

impl Seats {
    fn missing(&self, hosts: u32) -> Vec<String> {
        let describe = |host| match self.notes.get(&host) {
            Some(note) => format!("host {host}, which {note}"),
            None => format!("host {host}"),
        };
        (1..hosts)
            .filter(|host| !self.members.get(host).is_some_and(Member::is_linked))
            .map(describe)
            .collect()
    }

    fn judge(&self, hello: &Hello) -> Result<Deployment, Trouble> {
        terms::compare(self.terms.as_ref().expect("they were waited for"), &hello.terms, hello.host)?;
        let deployment = hello.deployment.clone().unwrap_or_default();
        if let Some(member) = self.members.get(&hello.host) {
            let cause = format!("`--node-rank {}` is taken by {}", hello.host, member.address);
            return Err(Trouble {
                cause,
                hint: "Give each host its own `--node-rank`".into(),
                permanent: true,
            });
        }
        self.agreed.iter().try_for_each(|agreed| terms::check_capacity(agreed, &deployment, hello.host))?;
        Ok(deployment)
    }
}

async fn listen(cluster: &Cluster, status: &SharedStatus) -> Result<TcpListener, Failure> {
    let (began, mut has_warned) = (Instant::now(), false);
    loop {
        match cluster.listen().await {
            Err(problem) if problem.kind == UNRESOLVED && began.elapsed() < NAME_PATIENCE => {
                if !std::mem::replace(&mut has_warned, true) {
                    warn!("{}: trying again for {} s", one_line(&problem.message), NAME_PATIENCE.as_secs());
                    status.send_modify(|status| status.reason = problem.message);
                }
                sleep(Duration::from_secs(1)).await;
            }
            outcome => return outcome.map_err(|problem| failure::from_problems(&[problem])),
        }
    }
}

impl Door {
    async fn accept(self: Arc<Self>, mut listener: TcpListener) {
        let mut callers = JoinSet::new();
        loop {
            tokio::select! {
                (stream, caller) = Listener::accept(&mut listener) => {
                    callers.spawn(self.clone().answer(stream, caller));
                    // Steps share this thread, and get their turn between any two callers.
                    tokio::task::yield_now().await;
                }
                Some(_) = callers.join_next() => {}
            }
        }
    }

    async fn answer(self: Arc<Self>, stream: TcpStream, caller: SocketAddr) {
        let (caller, patience) = (caller.ip().to_canonical(), self.cluster.patience());
        let (link, hello) = match self.hear_hello(stream, caller).await {
            Ok(heard) => heard,
            Err(error) => return self.refusals.note(caller, &error),
        };
        let host = hello.host;
        if let Some(trouble) = &hello.trouble {
            warn!("Host {host} ({caller}) cannot start: {}", one_line(&trouble.cause));
            return self.note(host, format!("could not start: {}", one_line(&trouble.cause)));
        }
        let mut seats = self.seats.subscribe();
        let _ = seats.wait_for(|seats| seats.terms.is_some()).await;
        // A host that was restarted may be back before its old link has fallen silent for long enough.
        let _ =
            timeout(patience + SEAT_MARGIN, seats.wait_for(|seats| !seats.members.contains_key(&host))).await;
        let verdict = seats.borrow().judge(&hello);
        match verdict {
            Ok(deployment) => self.seat(host, deployment, link).await,
            Err(refusal) => {
                warn!("Refused host {host} ({caller}): {}", one_line(&refusal.cause));
                self.note(host, format!("was refused: {}", one_line(&refusal.cause)));
                let dismissal = Dismissal { reason: Some(Reason::Refusal(refusal)) };
                link.close_with(Order { order: Some(order::Order::Dismissal(dismissal)) }).await;
            }
        }
    }

    async fn hear_hello(
        &self,
        stream: TcpStream,
        caller: IpAddr,
    ) -> Result<(Link<Order, News>, Hello), LinkError> {
        let greeted = self.awaiting_greeting.run(caller, answer_greeting(stream)).await?;
        let secured = self.awaiting_proof.run(caller, self.acceptor.accept(greeted)).await?;
        let mut link = Link::<Order, News>::new(secured, self.cluster.patience())?;
        match link.receive().await?.news {
            Some(news::News::Hello(hello)) if hello.host > 0 => Ok((link, hello)),
            _ => Err(LinkError::Stranger),
        }
    }

    async fn seat(&self, host: u32, deployment: Deployment, link: Link<Order, News>) {
        link.send(Order { order: Some(order::Order::Welcome(true)) });
        let (member, relaying) = Member::new(host, deployment, link);
        let address = member.address;
        info!("Host {host} ({address}) has joined");
        self.seats.send_modify(|seats| _ = seats.members.insert(host, member));
        let ending = relaying.await;
        self.seats.send_modify(|seats| _ = seats.members.remove(&host));
        self.note(host, format!("was last at {address}: {ending}"));
    }

    fn note(&self, host: u32, note: String) {
        if host < self.cluster.hosts {
            self.seats.send_modify(|seats| _ = seats.notes.insert(host, note));
        }
    }
}
