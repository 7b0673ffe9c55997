//! SQS's JSON API.

use std::time::Duration;

use serde_json::{Value, json};

use super::{
    account::{ACCOUNT_ID, Account},
    wire::{ApiResult, fail},
};

const DEFAULT_VISIBILITY_SECONDS: u64 = 30;
const MAX_VISIBILITY_SECONDS: u64 = 12 * 3600;

pub(super) fn call(account: &mut Account, url: &str, operation: &str, input: &Value) -> ApiResult {
    let name = account.get_stack_name();
    let queue_url = format!("{url}/{ACCOUNT_ID}/{name}");
    let queue = &mut account.queue;
    match operation {
        "ListQueues" => Ok(json!({ "QueueUrls": [queue_url] })),
        "GetQueueUrl" if input["QueueName"] == name => Ok(json!({ "QueueUrl": queue_url })),
        _ if input["QueueUrl"] != queue_url => fail("QueueDoesNotExist", "The specified queue does not exist."),
        "SendMessage" => {
            queue.send(input["MessageBody"].as_str().unwrap_or_default().to_owned());
            Ok(json!({ "MessageId": queue.get_sent_count().to_string() }))
        }
        "ReceiveMessage" => {
            let visibility_timeout = input["VisibilityTimeout"].as_u64().unwrap_or(DEFAULT_VISIBILITY_SECONDS);
            let visibility_timeout = Duration::from_secs(visibility_timeout.min(MAX_VISIBILITY_SECONDS));
            match input["MaxNumberOfMessages"].as_u64().unwrap_or(1) {
                max_count @ 1..=10 => Ok(json!({ "Messages": queue.receive(max_count as usize, visibility_timeout) })),
                _ => fail("InvalidParameterValue", "MaxNumberOfMessages must be between 1 and 10."),
            }
        }
        "DeleteMessage" => match input["ReceiptHandle"].as_str().and_then(|receipt| receipt.parse().ok()) {
            Some(id) => {
                queue.delete(id);
                Ok(json!({}))
            }
            None => fail("ReceiptHandleIsInvalid", "The receipt handle is not valid."),
        },
        _ => fail("UnknownOperationException", format!("sqs:{operation} is not simulated.")),
    }
}
